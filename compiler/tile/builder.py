"""The builder with which each kernel family emits its tile program."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.elementwise import MEANINGS, Fn
from tandem.compiler.ir.kernel import Apply, Attended, Convert, Kernel, Literal, Value, last_index
from tandem.compiler.ir.symbolic import (
    PositivePart,
    Quotient,
    Size,
    Symbol,
    bounds,
    is_multiple,
    minimum,
    product,
    terms,
    vmax,
    vmin,
)
from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import (
    Address,
    Buffer,
    Dimension,
    Layout,
    Less,
    Mask,
    Memory,
    Op,
    Program,
    Tile,
    Unroll,
    Variable,
    dimensions_of,
    without,
)
from tandem.errors import ConfigError

AnyDefinition = TypeVar("AnyDefinition", bound=ir.Definition)
Digit: TypeAlias = tuple[int, int]
"""The extent of one dimension of a layout, and its stride across threads."""
REGISTERS = 0
"""The stride of a dimension that lies in registers."""
_INT32_SAFE = 2**30
"""Sizes below this fit 32 bits even when extents are rounded up to whole tiles."""


class Schedule(Protocol):
    """How a kernel is cut into tiles, and a tile among threads. Every schedule is a frozen record."""

    @property
    def threads(self) -> int: ...

    def tiles(self, kernel: Kernel) -> Size: ...

    def shared_bytes(self, kernel: Kernel) -> int:
        """Returns an upper bound, which is known without building the program."""

    def build(self, b: "Builder") -> None: ...


def require_multiples(schedule: object, **units: int) -> None:
    for name, unit in units.items():
        if type(value := getattr(schedule, name)) is not int or value <= 0 or value % unit:
            kind = "integer" if unit == 1 else f"multiple of {unit}"
            raise ConfigError(f"the {name} of {type(schedule).__name__} must be a positive {kind}, not {value!r}")


@dataclass(frozen=True)
class Span:
    """The positions that a tile covers along one of a kernel's axes, and where they exist."""

    position: Size
    valid: Mask = ()

    @staticmethod
    def of(layout: Layout, origin: Size, limit: Size) -> "Span":
        position = origin + ir.coordinate(layout)
        return Span(position, (Less(position, limit),))


@dataclass
class Stage:
    """A pipeline that is being built. What is emitted before `consume` is called is its producer."""

    step: Size
    ops: list[Op]
    condition: Mask = ()
    produced: int = 0

    def consume(self) -> None:
        self.produced = len(self.ops)


def build(kernel: Kernel, schedule: Schedule, warp: int = 1, in_shared: frozenset[int] = frozenset()) -> Program:
    """Builds a kernel's tile program. `warp` threads can exchange registers, and `in_shared` slots are not global."""
    b = Builder(kernel, schedule, warp, in_shared)
    schedule.build(b)
    rounds = b.approximate or all(dtype == dtypes.bfloat16 for dtype in kernel.slots[: len(kernel.stores)])
    approximate = rounds and any(isinstance(x, Apply | Attended) for x in kernel.body)
    fields = b.threads, b.index_type, b.buffers, tuple(b.ops)
    return Program(*fields, approximate=approximate, approximate_division=approximate and _divides_smoothly(kernel))


def _divides_smoothly(kernel: Kernel) -> bool:
    """Whether a kernel divides, and neither truncates nor compares what follows, where a last bit can change much."""

    def jumps(value: Value) -> bool:
        if isinstance(value, Apply):
            return value.fn in (Fn.FLOOR, Fn.ROUND, Fn.FMOD) or MEANINGS[value.fn].compares
        return isinstance(value, Convert) and value.dtype not in dtypes.FLOATS

    quotients = {i for i, x in enumerate(kernel.body) if isinstance(x, Apply) and x.fn is Fn.DIV}
    return bool(quotients) and quotients.isdisjoint(kernel.needed(i for i, x in enumerate(kernel.body) if jumps(x)))


class Builder:
    """Collects the operations and the buffers of one kernel's tile program."""

    def __init__(self, kernel: Kernel, schedule: Schedule, warp: int, in_shared: frozenset[int]) -> None:
        self.kernel, self.threads, self.warp = kernel, schedule.threads, warp
        """`threads` are those that compute. Warp specialisation adds others, which only load."""
        self.approximate = False
        self.ops: list[Op] = []
        self.buffers = {
            ir.argument(slot): Buffer(dtype, Memory.SHARED if slot in in_shared else Memory.GLOBAL)
            for slot, dtype in enumerate(kernel.slots)
        }
        largest = max(map(_magnitude, [*kernel.sizes, product(axis.extent for axis in kernel.axes)]))
        self.index_type = dtypes.int32 if largest < _INT32_SAFE else dtypes.int64
        self.tile = self.variable(Tile(ir.TILE, self.index_type), schedule.tiles(kernel))
        self._names, self._numbers = Counter[str](), count()

    def _name(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}" if stem == "v" else f"{stem}_{self._names[stem] - 1}"

    def emit(self, op: AnyDefinition) -> Tile:
        self.ops.append(op)
        return op.result

    def new_tile(self, dtype: DType, *over: object, name: str = "v") -> Tile:
        """Returns a tile that varies along all the dimensions of the tiles, sizes, addresses and masks given."""
        return Tile(self._name(name), dtype, dimensions_of(*over))

    # Layouts and indices.

    def dimension(self, name: str, extent: Size, stride: int = REGISTERS, *, innermost: bool = False) -> Dimension:
        number = next(self._numbers) + (1000 if innermost else 0)
        return Dimension(self._name(name), extent, stride, number, max=last_index(extent))

    def layout(self, name: str, *digits: Digit) -> Layout:
        """Makes a dimension for each digit, the least significant first. Digits of extent 1 are left out."""
        return tuple(reversed([self.dimension(name, *digit) for digit in reversed(digits) if digit[0] != 1]))

    def blocked(self, outer: int, inner: int, width: int, threads: int) -> tuple[Layout, Layout]:
        """Lays a matrix out for coalesced access: each thread has `width` neighbours, and the next thread the next."""
        width = math.gcd(width, inner)
        across = math.gcd(inner // width, threads)
        down = math.gcd(outer, threads // across)
        rows = self.layout("i", (down, across), (outer // down, REGISTERS))
        return rows, self.layout("j", (width, REGISTERS), (across, 1), (inner // width // across, REGISTERS))

    def serial(self, name: str, origin: Size, limit: Size, most: int) -> tuple[Layout, Span]:
        """Lays up to `most` positions out in one thread. The dimension ends at the limit, so it needs no mask."""
        whole = is_multiple(limit, most) and (origin != 0 or vmin(limit) > 0)
        extent = most if whole else self.let("count", minimum(limit - origin, most), min(most, vmax(limit)) + 1)
        dimension = self.dimension(name, extent)
        return (dimension,), Span(origin + dimension)

    def variable(self, tile: Tile, extent: Size, least: int = 0) -> Variable:
        return Variable(tile.name, extent, tile, min=least, max=last_index(extent, least))

    def let(self, name: str, value: Size, extent: Size | None = None) -> Size:
        """Names a size that is never negative. Wherever it is used unmasked, it is below `extent`."""
        if isinstance(value, int | Symbol):
            return value
        tile = self.emit(ir.Index(self.new_tile(self.index_type, value, name=name), value))
        return self.variable(tile, vmax(value) + 1 if extent is None else extent)

    def cluster_rank(self, size: int) -> Size:
        """Returns the block's position in its cluster. Only what depends on it can differ within the cluster."""
        if size == 1:
            return 0
        return self.variable(self.emit(ir.Index(Tile(ir.RANK, self.index_type), self.tile % size)), size)

    def unravel(self, flat: Size, extents: dict[str, Size]) -> list[Size]:
        """Splits a row-major position into a named index for each extent."""
        indices: list[Size] = []
        pending = [(name, extent) for name, extent in extents.items() if extent != 1]
        for name, extent in reversed(extents.items()):
            if extent == 1:
                indices.append(0)
                continue
            pending.pop()
            if not pending and isinstance(flat, Variable) and flat.extent == extent:
                indices.append(flat)
                continue
            rest = self.let(pending[-1][0], flat // extent, product(x for _, x in pending)) if pending else 0
            index = self.new_tile(self.index_type, flat, name=name)
            indices.append(self.variable(self.emit(ir.Index(index, flat - rest * extent)), extent))
            flat = rest
        return indices[::-1]

    # Control flow.

    @contextmanager
    def block(self) -> Iterator[list[Op]]:
        """Collects what is emitted inside, instead of adding it to the program."""
        outer, self.ops = self.ops, []
        yield self.ops
        self.ops = outer

    @contextmanager
    def loop(
        self, name: str, stop: Size, start: Size = 0, step: Size = 1, unroll: Unroll = Unroll.NONE
    ) -> Iterator[Size]:
        if (start, stop) == (0, 1):
            yield 0
            return
        counter = self.new_tile(self.index_type, name=name)
        with self.block() as body:
            yield self.variable(counter, stop)
        self.emit(ir.Loop(counter, start, stop, step, unroll, tuple(body)))

    @contextmanager
    def persistent_loop(self, stop: Size, start: Size, step: Size) -> Iterator[Size]:
        counter = self.new_tile(self.index_type, name="iteration")
        with self.block() as body:
            yield self.variable(counter, stop)
        self.emit(ir.Loop(counter, start, stop, step, Unroll.NONE, tuple(body), persistent=True))

    @contextmanager
    def unrolled(self, dimensions: Layout) -> Iterator[tuple[Size, ...]]:
        """Loops over register dimensions, for `extract`."""
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self.loop("chunk", x.extent, unroll=Unroll.FULLY)) for x in dimensions)

    @contextmanager
    def when(self, *condition: Less) -> Iterator[None]:
        with self.block() as body:
            yield
        self.ops.append(ir.When(condition, tuple(body)))

    @contextmanager
    def pipeline(self, name: str, steps: Size, stages: int) -> Iterator[Stage]:
        counter = self.new_tile(self.index_type, name=name)
        with self.block() as ops:
            yield (stage := Stage(self.variable(counter, steps), ops))
        produce, consume = tuple(ops[: stage.produced]), tuple(ops[stage.produced :])
        self.emit(ir.Pipeline(counter, steps, stages, stage.condition, produce, consume))

    # Values.

    def constant(self, value: Array | float, dtype: DType) -> Tile:
        return self.emit(ir.Constant(self.new_tile(dtype), Literal(dtype, np.array(value, dtype).tobytes())))

    def index(self, value: Size, dtype: DType) -> Tile:
        return self.emit(ir.Index(self.new_tile(dtype, value), value))

    def map(self, fn: Fn, *operands: Tile | float) -> Tile:
        """Applies an elementwise function. A number takes the type of the last tile."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Tile))
        tiles = tuple(x if isinstance(x, Tile) else self.constant(x, dtype) for x in operands)
        return self.emit(ir.Map(self.new_tile(dtypes.bool_ if MEANINGS[fn].compares else dtype, tiles), fn, tiles))

    def cast(self, tile: Tile, dtype: DType) -> Tile:
        return tile if tile.dtype == dtype else self.emit(ir.Cast(self.new_tile(dtype, tile), tile))

    def where(self, mask: Mask, then: Tile, otherwise: Array | float) -> Tile:
        if all(less.always_holds() for less in mask):
            return then
        other = self.constant(otherwise, then.dtype)
        return self.emit(ir.Where(self.new_tile(then.dtype, mask, then), mask, then, other))

    def mutable(self, name: str, value: Array | float, dtype: DType, *over: object) -> Tile:
        return self.assign(self.new_tile(dtype, *over, name=name), self.constant(value, dtype))

    def assign(self, tile: Tile, value: Tile) -> Tile:
        return self.emit(ir.Assign(tile, value))

    def extract(self, tile: Tile, dimensions: Layout, indices: Sequence[Size]) -> Tile:
        if not dimensions:
            return tile
        result = self.new_tile(tile.dtype, without(tile.dimensions, dimensions))
        return self.emit(ir.Extract(result, tile, dimensions, tuple(indices)))

    def shuffle(self, tile: Tile, lane: Dimension, register: Dimension) -> tuple[Tile, dict[Dimension, Dimension]]:
        """Exchanges a lane bit and a register bit. Returns the result, and the dimension that replaces each."""
        new = self.dimension("e", 2), self.dimension("lane", 2, lane.stride)
        result = self.new_tile(tile.dtype, without(tile.dimensions, (lane, register)), new)
        return self.emit(ir.Shuffle(result, tile, (lane, register), new)), {lane: new[0], register: new[1]}

    # Memory.

    def allocate(self, name: str, dtype: DType, *shape: int) -> str:
        """Adds an array that all the block's threads can reach."""
        memory = Memory.PRIVATE if self.threads == 1 else Memory.SHARED
        self.buffers[name := self._name(name)] = Buffer(dtype, memory, shape)
        return name

    def load(self, address: Address, mask: Mask = (), valid: Mask = ()) -> Tile:
        result = self.new_tile(self.buffers[address.buffer].dtype, address, mask)
        return self.emit(ir.Load(replace(result, dimensions=dimensions_of(result, valid)), address, mask, valid))

    def store(self, address: Address, value: Tile, mask: Mask = (), threads: int = 0) -> None:
        """Stores a tile. Of the threads that hold copies of an element, only the first stores it."""
        across = sorted((x for x in dimensions_of(address, value, mask) if x.stride), key=lambda x: x.stride)
        covered = 1
        for stride, extent in [*((x.stride, x.capacity) for x in across), (threads or self.threads, 1)]:
            if stride > covered:
                mask += (Less(self.dimension("copy", stride // covered, covered), 1),)
            covered = stride * extent
        self.ops.append(ir.Store(address, value, mask))


def _magnitude(size: Size) -> int:
    """Returns a bound on every partial sum and product that evaluating a size involves."""
    largest = total = 0
    for monomial, factor in terms(size):
        term = abs(factor)
        for atom in monomial:
            term *= max(1, *map(abs, bounds(atom)))
            if isinstance(atom, Quotient | PositivePart):
                parts = (atom.value,) if isinstance(atom, PositivePart) else (atom.numerator, atom.denominator)
                largest = max(largest, *map(_magnitude, parts))
        total += term
    return max(largest, total)
