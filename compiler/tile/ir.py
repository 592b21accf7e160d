"""The tile IR: typed tiles, and the operations that one block of threads performs on them.

A tile has named dimensions. Each lies either across threads or in one thread's registers, so a tile's type is also its
layout. Tiles broadcast against each other by name. Dimensions are symbols, and an address or a predicate is a symbolic
size over them: a row of 512 elements may be `4 * lane + element`, with `lane` across 128 threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import cached_property
from typing import Self, TypeAlias

from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import Axis, Literal
from tandem.compiler.ir.symbolic import Expr, Size, Symbol, from_terms, symbols, terms, total, vmax


@dataclass(frozen=True, eq=False, repr=False)
class Dimension(Axis):
    """One dimension of a tile. Only a single thread's dimension may have an extent that is not a constant."""

    stride: int
    """The distance between the threads that hold neighbouring indices, or 0 if one thread's registers hold them all."""
    number: int
    """A tile's dimensions are in the order of their numbers."""

    @property
    def capacity(self) -> int:
        return self.max + 1


Layout: TypeAlias = tuple[Dimension, ...]
"""The dimensions that together make up one axis of a block of data, the least significant first."""


def coordinate(layout: Layout) -> Size:
    """Returns the position along the axis that the layout's dimensions stand for."""
    return from_terms(((x,), capacity(layout[:i])) for i, x in enumerate(layout))


def capacity(dimensions: Iterable[Dimension]) -> int:
    return math.prod(x.capacity for x in dimensions)


def split(layout: Layout, extent: int) -> tuple[Layout, Layout]:
    """Splits a layout into the dimensions within a run of `extent` elements, and those that count such runs."""
    count = next((i for i in range(len(layout)) if capacity(layout[:i]) >= extent), len(layout))
    return layout[:count], layout[count:]


def in_registers(dimensions: Iterable[Dimension]) -> Layout:
    return tuple(x for x in dimensions if not x.stride)


def without(dimensions: Iterable[Dimension], dropped: Iterable[Dimension]) -> Layout:
    names = {x.name for x in dropped}
    return tuple(x for x in dimensions if x.name not in names)


@dataclass(frozen=True)
class Tile:
    """A value in registers. Threads that its dimensions do not tell apart hold copies of the same elements."""

    name: str
    dtype: DType
    dimensions: Layout = ()


@dataclass(frozen=True, eq=False, repr=False)
class Variable(Axis):
    """An integer tile as a symbol, for use in addresses and predicates. Its values are below `extent`."""

    tile: Tile


@dataclass(frozen=True)
class Less:
    """The predicate `position < limit`."""

    position: Size
    limit: Size

    def always_holds(self) -> bool:
        """Whether the ranges prove it, with each index at its last value, which may be symbolic."""
        if isinstance(self.limit, int):
            return vmax(self.position) < self.limit
        parts: list[Size] = []
        for monomial, factor in terms(self.position):
            match monomial:
                case (Axis() as axis,) if factor > 0:
                    parts.append((axis.extent - 1) * factor)
                case _:
                    parts.append(from_terms([(monomial, factor)]))
        return vmax(total(parts) - self.limit) < 0


Mask: TypeAlias = tuple[Less, ...]
"""Predicates that must all hold."""


class Memory(Enum):
    GLOBAL = auto()
    SHARED = auto()
    PRIVATE = auto()


@dataclass(frozen=True)
class Buffer:
    """An argument of the kernel, which has no shape and is indexed by one offset, or an array of the block's own."""

    dtype: DType
    memory: Memory
    shape: tuple[int, ...] = ()
    padding: int = 0
    """Unused elements after each row, against bank conflicts."""
    swizzled: bool = False
    """Whether its matrices are stored as columns of up to 128 bytes, with the 16-byte chunks of each row XORed."""
    stages: int = 1
    """Its copies in a pipeline's ring. `UseStage` says which one an address means."""
    start: int = 0
    """Its first byte in the block's shared memory."""

    @property
    def stage_size(self) -> int:
        """The elements of one stage, with their padding."""
        return math.prod(self.shape[:-1]) * (self.shape[-1] + self.padding)

    @property
    def nbytes(self) -> int:
        return self.stages * self.stage_size * self.dtype.itemsize


@dataclass(frozen=True)
class Address:
    buffer: str
    index: tuple[Size, ...]


@dataclass(frozen=True)
class Vector:
    """The register dimensions along which an access is contiguous, so that one instruction moves them all."""

    layout: Layout
    aligned: bool
    """Whether the address is proved to be aligned. Otherwise the kernel tests it."""
    partial: Mask = ()
    """The predicates of the access that can change within one vector."""


@dataclass(frozen=True)
class MatrixInstruction:
    """A tensor core's instruction, or a CPU's register-blocked microkernel: `[m, k] @ [k, n]` added to accumulators."""

    kind: str
    """What the renderer lowers it to, which also fixes the layout of its fragments."""
    operands: DType
    accumulator: DType
    m: int
    n: int
    """The least N. A `wgmma` takes any multiple up to 256."""
    k: int
    architectures: range = range(0)
    """The CUDA compute capabilities that have it."""
    lanes: int = 0
    """The elements in one of a CPU's vectors."""

    def __repr__(self) -> str:
        return f"{self.kind}.m{self.m}n{self.n}k{self.k}.{self.operands}"


@dataclass(frozen=True)
class Op:
    """An operation of a tile program. Its `result`, if it has one, is the tile that it defines or changes."""

    @cached_property
    def parts(self) -> list[Tile | Symbol]:
        """The tiles and the symbols that its own fields mention, apart from its result."""
        return [x for field in fields(self) if field.name != "result" for x in _parts(getattr(self, field.name))]

    @cached_property
    def reads(self) -> set[str]:
        """The names of the tiles that it and its bodies read."""
        own = {x.name for x in self.parts if isinstance(x, Tile | Variable)}
        return own.union(*(op.reads for body in self.bodies for op in body))

    @property
    def bodies(self) -> tuple[Block, ...]:
        return ()

    def with_bodies(self, *bodies: Block) -> Self:
        return self


Block: TypeAlias = tuple[Op, ...]


def _parts(value: object) -> Iterator[Tile | Symbol]:
    if isinstance(value, Tile | Symbol):
        yield value
    elif isinstance(value, Expr):
        yield from symbols(value)
    elif isinstance(value, Less):
        yield from symbols(value.position, value.limit)
    elif isinstance(value, Address):
        yield from symbols(*value.index)
    elif isinstance(value, tuple):
        for item in value:
            yield from _parts(item)


def dimensions_of(*values: object) -> Layout:
    """Returns all the dimensions along which some tiles, sizes, addresses and masks vary."""
    found: dict[int, Dimension] = {}
    for part in _parts(values):
        if isinstance(part, Dimension):
            found[part.number] = part
        elif isinstance(part, Tile | Variable):
            found |= {x.number: x for x in (part if isinstance(part, Tile) else part.tile).dimensions}
    return tuple(found[number] for number in sorted(found))


@dataclass(frozen=True)
class Definition(Op):
    result: Tile


@dataclass(frozen=True)
class Constant(Definition):
    value: Literal


@dataclass(frozen=True)
class Index(Definition):
    """Evaluates a symbolic size."""

    value: Size


@dataclass(frozen=True)
class Map(Definition):
    fn: Fn
    operands: tuple[Tile, ...]


@dataclass(frozen=True)
class Cast(Definition):
    operand: Tile


@dataclass(frozen=True)
class Where(Definition):
    mask: Mask
    then: Tile
    otherwise: Tile


@dataclass(frozen=True)
class Assign(Definition):
    """Sets a mutable tile, such as a loop's accumulator. The first assignment in a scope declares it."""

    operand: Tile


@dataclass(frozen=True)
class CheckIndex(Definition):
    """Wraps an index from [-limit, limit) into [0, limit). It gives -1 for any other, and records it as a fault."""

    operand: Tile
    limit: Size
    valid: Mask
    """Elsewhere it gives -1 and records nothing."""


@dataclass(frozen=True)
class Extract(Definition):
    """Takes one index of some register dimensions. Each index must be a constant once loops are unrolled."""

    operand: Tile
    dimensions: Layout
    indices: tuple[Size, ...]


@dataclass(frozen=True)
class Load(Definition):
    address: Address
    mask: Mask = ()
    """Elsewhere the result is zero."""
    valid: Mask = ()
    """Elsewhere the result is undefined, which can be cheaper."""
    vector: Vector | None = None


@dataclass(frozen=True)
class Store(Op):
    address: Address
    value: Tile
    mask: Mask = ()
    vector: Vector | None = None


@dataclass(frozen=True)
class Atomic(Op):
    """Adds integers to global memory, or keeps the greater of 32-bit ones, whatever other threads do meanwhile."""

    fn: Fn
    address: Address
    value: Tile
    mask: Mask = ()


@dataclass(frozen=True)
class Reduce(Definition):
    """Reduces over dimensions that lie in registers or within a warp. Every thread that took part gets the result."""

    fn: Fn
    operand: Tile
    over: Layout


@dataclass(frozen=True)
class Scan(Definition):
    """An exclusive prefix scan along one dimension, which lies in registers or within a warp."""

    fn: Fn
    operand: Tile
    along: Dimension


@dataclass(frozen=True)
class Shuffle(Definition):
    """A layout conversion within a warp: a lane dimension and a register dimension, both of 2, change places."""

    operand: Tile
    old: tuple[Dimension, Dimension]
    """The operand's lane dimension and its register dimension."""
    new: tuple[Dimension, Dimension]
    """What stands for each in the result: a register dimension and a lane dimension."""


@dataclass(frozen=True)
class ReduceScatter(Definition):
    """Sums over a lane dimension of 2. Each of the two lanes keeps one index of a register dimension, or both all."""

    operand: Tile
    lane: Dimension
    moved: tuple[Dimension, ...]
    """That register dimension and the lane dimension that stands for it in the result, or nothing."""


@dataclass(frozen=True)
class Dot(Definition):
    """Adds the sum over `k` of `lhs * rhs` to the result, or sets the result to it.

    With no instruction it is fused multiply-adds on registers. An instruction rounds the operands to its type.
    """

    lhs: Tile | Address
    rhs: Tile | Address
    m: Layout
    n: Layout
    k: Layout
    instruction: MatrixInstruction | None = None
    accumulates: bool = True


@dataclass(frozen=True)
class Prefetch(Op):
    address: Address
    mask: Mask
    level: int
    """The cache to fill: 1 or 2."""


@dataclass(frozen=True)
class AsyncCopy(Op):
    """Starts a copy of 16-byte vectors from global to shared memory. Where the mask fails, it writes zeros."""

    address: Address
    source: Address
    mask: Mask
    vector: Vector


@dataclass(frozen=True)
class UseStage(Op):
    """Until its scope ends, addresses in these buffers mean this stage of their rings."""

    buffers: tuple[str, ...]
    stage: Size


@dataclass(frozen=True)
class CommitCopies(Op):
    """Closes a group of asynchronous copies."""


@dataclass(frozen=True)
class WaitCopies(Op):
    """Waits until at most `pending` of the thread's groups of asynchronous copies are unfinished."""

    pending: int


@dataclass(frozen=True)
class Barrier(Op):
    """Waits for all the block's threads, whose writes to shared memory are then visible."""


@dataclass(frozen=True)
class Verbatim(Op):
    """Source code that a user wrote, in the device's own language."""

    text: str


class Unroll(Enum):
    NONE = auto()
    PARTLY = auto()
    FULLY = auto()


@dataclass(frozen=True)
class Loop(Definition):
    """Runs its body with the result at `start`, `start + step` and so on, while that is below `stop`."""

    start: Size
    stop: Size
    step: Size
    unroll: Unroll
    body: Block
    persistent: bool = False
    """Whether its iterations are independent tiles, which a block's warpgroups may take in turn."""

    @property
    def bodies(self) -> tuple[Block, ...]:
        return (self.body,)

    def with_bodies(self, *bodies: Block) -> Self:
        return replace(self, body=bodies[0])


@dataclass(frozen=True)
class When(Op):
    """A branch on predicates that are the same for every thread. With none, it is only a scope."""

    condition: Mask
    body: Block
    otherwise: Block = ()

    @property
    def bodies(self) -> tuple[Block, ...]:
        return self.body, self.otherwise

    def with_bodies(self, *bodies: Block) -> Self:
        return replace(self, body=bodies[0], otherwise=bodies[1])


@dataclass(frozen=True)
class Pipeline(Definition):
    """A loop of `count` steps whose producer fills buffers and whose consumer reads them.

    The producer depends on nothing that the consumer computes, so it may run up to `stages - 1` steps ahead.
    """

    count: Size
    stages: int
    condition: Mask
    """Steps for which it fails are skipped."""
    produce: Block
    consume: Block

    @property
    def bodies(self) -> tuple[Block, ...]:
        return self.produce, self.consume

    def with_bodies(self, *bodies: Block) -> Self:
        return replace(self, produce=bodies[0], consume=bodies[1])

    @property
    def buffers(self) -> list[str]:
        return [op.address.buffer for op in self.produce if isinstance(op, Store | AsyncCopy)]


TILE = "tile"
"""The name of the scalar that numbers a launch's blocks."""
CONSUMER = "consumer"
"""The name of the scalar that tells the two consumers of a warp-specialised program apart."""
RANK = "rank"
"""The name of the scalar that numbers a cluster's blocks."""


@dataclass(frozen=True)
class Program:
    """What one block of threads does for one tile of a kernel. Its arguments are the buffers `p0`, `p1` and so on."""

    threads: int
    index_type: DType
    buffers: Mapping[str, Buffer]
    body: Block
    approximate: bool = field(default=False, kw_only=True)
    """Whether exp, tanh and erf may be off by 3e-5, which is far below the rounding of its operands or results."""
    approximate_division: bool = field(default=False, kw_only=True)
    """Whether a quotient may be off by two units in the last place."""

    def __str__(self) -> str:
        from tandem.compiler.tile.printer import format_program

        return format_program(self)

    @property
    def shared_bytes(self) -> int:
        return max(
            (x.start + x.nbytes for x in self.buffers.values() if x.shape and x.memory is Memory.SHARED), default=0
        )

    def rewrite(self, rule: Callable[[Op], Iterable[Op]]) -> Program:
        return replace(self, body=rewrite(self.body, rule))


def argument(slot: int) -> str:
    return f"p{slot}"


def slot_of(argument: str) -> int:
    return int(argument.removeprefix("p"))


def walk(block: Sequence[Op]) -> Iterator[Op]:
    for op in block:
        yield op
        for body in op.bodies:
            yield from walk(body)


def rewrite(block: Block, rule: Callable[[Op], Iterable[Op]]) -> Block:
    """Replaces each operation by the rule's, after those in its bodies."""
    result: list[Op] = []
    for op in block:
        result += rule(op.with_bodies(*(rewrite(body, rule) for body in op.bodies)) if op.bodies else op)
    return tuple(result)


def accesses(op: Op) -> tuple[list[Address], list[Address]]:
    """Returns the addresses that an operation itself reads, and those that it writes."""
    match op:
        case Load():
            return [op.address], []
        case Store() | Atomic():
            return [], [op.address]
        case AsyncCopy():
            return [op.source], [op.address]
        case Dot():
            return [x for x in (op.lhs, op.rhs) if isinstance(x, Address)], []
    return [], []
