"""The body of one tile, as C.

A tile function is handed its index (`tile`), its thread (`thread`), scratch memory (`shared`) and its buffers, and
assumes nothing about the launch. Schedules write its loops; this module writes what goes inside them, a *strip* at a
time: a few neighbouring columns that one thread loads, then computes, then stores.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import compress
from typing import Protocol

from tandem.backends.gpu.expressions import TYPE_NAMES, applied, converted, literal, sized
from tandem.compiler.ir.kernel import Access, AffineIndex, Apply, Axis, Convert, Kernel, Literal, Load
from tandem.compiler.ir.symbolic import (
    PositivePart,
    Quotient,
    Size,
    Symbol,
    bounds,
    is_multiple,
    product,
    symbols,
    terms,
)
from tandem.errors import ConfigError

_INT32_SAFE = 2**30
"""Leaves room for the rounding up of extents to whole tiles."""


class Schedule(Protocol):
    """How a kernel is cut into tiles, and a tile among threads. Every schedule is a frozen record."""

    @property
    def threads(self) -> int: ...

    def shared_bytes(self, kernel: Kernel) -> int: ...

    def tiles(self, kernel: Kernel) -> Size: ...

    def write(self, tile: "Tile") -> None: ...


@dataclass(frozen=True)
class TensorMap:
    """A buffer as a copy engine sees it. The first axis is contiguous; the start and the others' strides are bytes."""

    slot: int
    itemsize: int
    start: Size
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]

    def at(self, known: Callable[[Size], int]) -> "TensorMap":
        extents, strides = (tuple(map(known, sizes)) for sizes in (self.extents, self.strides))
        return TensorMap(self.slot, self.itemsize, known(self.start), extents, strides)


class Tile:
    def __init__(self, kernel: Kernel, near: Container[int] = ()) -> None:
        """`near` are the slots that lie in shared memory."""
        self.kernel, self.near = kernel, near
        self.lines: list[str] = []
        self.names: dict[Symbol, str] = {axis: axis.name for axis in kernel.all_axes}
        self.names |= {dim: f"n{i}" for i, dim in enumerate(kernel.dims)}
        self.names |= {size: f"m{i}" for i, size in enumerate(kernel.unbacked)}
        self.known: dict[int, str] = {i: literal(v.value) for i, v in enumerate(kernel.body) if isinstance(v, Literal)}
        """C for each value that has been computed in the enclosing scopes."""
        magnitudes = map(_magnitude, [*kernel.sizes, product(axis.extent for axis in kernel.axes)])
        self.index = "i32" if max(magnitudes) < _INT32_SAFE else "i64"
        self.helpers: dict[str, str] = {}
        """Functions that its lines call, by name."""
        self.maps: dict[TensorMap, str] = {}
        self._depth = 1

    @property
    def parameters(self) -> dict[str, str]:
        """The type of each, by name: the maps, the buffers, the measured sizes, any fault record, and the dims."""
        kernel = self.kernel
        return (
            dict.fromkeys(self.maps.values(), "const TensorMap&")
            | {f"p{slot}": f"{self.pointer(slot)} RESTRICT" for slot in range(len(kernel.slots))}
            | {self.names[size]: self.index for size in kernel.unbacked}
            | ({"fault": "GLOBAL i64*"} if kernel.indirect_indices else {})
            | {self.names[dim]: self.index for dim in kernel.dims}
        )

    def function(self, name: str) -> str:
        """What has been written, as `name_tile`."""
        parameters = ", ".join(f"{kind} {name}" for name, kind in self.parameters.items())
        heading = f"INLINE void {name}_tile({self.index} tile, int thread, SHARED char* shared,\n    {parameters}) {{"
        helpers = (f"#ifndef HAS_{key}\n#define HAS_{key}\n{text}\n#endif\n" for key, text in self.helpers.items())
        return "\n".join([*helpers, heading, *self.lines, "}\n"])

    def nested(self, kernel: Kernel) -> "Tile":
        """Writes on from here, for a kernel with the same buffers, the same leading values and other axes."""
        inner = copy(self)
        inner.kernel, inner.names, inner.known = kernel, self.names | {x: x.name for x in kernel.axes}, dict(self.known)
        return inner

    def handed(self, wanted: TensorMap) -> str:
        return self.maps.setdefault(wanted, f"map{len(self.maps)}")

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, opening: str | None) -> Iterator[None]:
        """A scope. With no opening it is a scope for `known` alone."""
        outer = dict(self.known)
        if opening is not None:
            self.line(f"{opening} {{".lstrip())
            self._depth += 1
        yield
        self.known = outer
        if opening is not None:
            self._depth -= 1
            self.line("}")

    def define(self, name: str, value: str) -> None:
        self.line(f"const {self.index} {name} = {value};")

    def size(self, size: Size, names: Mapping[Symbol, str] | None = None) -> str:
        return sized(size, {**self.names, **(names or {})}, self.index)

    def unravel(self, flat: str, axes: Sequence[Axis]) -> None:
        """Defines the axes from a row-major position among them."""
        for i, axis in reversed(list(enumerate(axes))):
            below = product(inner.extent for inner in axes[i + 1 :])
            quotient = flat if below == 1 else f"{flat} / {self.size(below)}"
            self.define(axis.name, f"{quotient} % {self.size(axis.extent)}" if i else quotient)

    def address(self, access: Access, names: Mapping[Symbol, str] | None = None) -> str:
        return f"p{access.slot} + {self.size(access.offset, names)}"

    def below(self, position: str, limit: Size) -> str:
        """Whether a position lies from 0 up to the limit."""
        return f"((u{self.index[1:]}){position} < {self.size(limit)})"

    def within(self, access: Access, names: Mapping[Symbol, str] | None = None) -> list[str]:
        """The conditions under which an access reads memory."""
        return [self.below(self.size(position, names), limit) for position, limit in access.bounds]

    def pointer(self, slot: int) -> str:
        return f"{'SHARED' if slot in self.near else 'GLOBAL'} {'const ' * (slot > 0)}{self.slot_type(slot)}*"

    def slot_type(self, slot: int) -> str:
        return TYPE_NAMES[self.kernel.slots[slot]]

    def type_of(self, value: int) -> str:
        return TYPE_NAMES[self.kernel.body[value].dtype]

    def compute(self, targets: Sequence[int]) -> None:
        for i in self.kernel.needed(targets, self.known):
            self._compute(i, {}, None)

    def compute_invariants(self, targets: Sequence[int]) -> None:
        """Computes all that the targets need which is the same along a row."""
        for i in self.kernel.needed(targets, self.known):
            if self.kernel.columns not in self.kernel.varies[i]:
                self._compute(i, {}, None)

    def strip(
        self,
        width: int,
        targets: Sequence[int],
        use: Callable[[str | None], None],
        *,
        whole: bool = False,
        live: str = "",
    ) -> None:
        """Computes the targets at `column + e` for e below `width`, and calls `use` to write what becomes of them.

        `use` is given the condition under which e lies inside the row, or None if it always does, as the
        caller can promise with `whole`. Unless the condition `live` holds, no e does.
        """
        kernel, columns = self.kernel, self.kernel.columns
        self.compute_invariants(targets)
        whole = self._count(width, whole, live)
        for i in kernel.needed(targets, self.known):
            value = kernel.body[i]
            if isinstance(value, Load) and self._is_run(value.access):
                self._load_run(i, value, width)
        with self.block(f"UNROLL for (int e = 0; e < {width}; ++e)"):
            inside = None if whole else "e < count"
            for i in kernel.needed(targets, self.known):
                self._compute(i, {columns: "(column + e)"}, inside)
            use(inside)

    def _count(self, width: int, whole: bool, live: str) -> bool:
        """Defines how many of a strip's elements exist, and says whether all are sure to."""
        extent = self.kernel.columns.extent
        whole = whole or is_multiple(extent, width)
        count = width if whole else f"min_{self.index}({self.size(extent)} - column, {width})"
        self.line(f"const int count = {f'{live} ? {count} : 0' if live else count};")
        return whole and not live

    def store_strip(self, width: int) -> None:
        self.line(f"{self.type_of(self.kernel.result)} result[{width}];")
        self._compute_result(width, "result")
        self._store(width, "result")

    def store_strips(
        self,
        strips: int,
        width: int,
        places: Mapping[Axis, str],
        block: tuple[int, int],
        begin: Callable[[], None] = lambda: None,
    ) -> None:
        """For each `s`, the strip at these places along some axis and the columns, within a `block` that may jut out.

        `begin` writes what a strip starts from. None is stored before all are computed, so that their loads overlap.
        """
        kernel, each, (down, across) = self.kernel, unrolled("s", strips), places
        juts = [not is_multiple(axis.extent, size) for axis, size in zip(places, block, strict=True)]
        tests = f"wanted < {self.size(down.extent)}", f"column < {self.size(across.extent)}"
        live = " && ".join(compress(tests, juts))

        def place() -> None:
            self.define("wanted", places[down])
            self.define(down.name, f"min_{self.index}(wanted, {self.size(down.extent - 1)})" if juts[0] else "wanted")
            self.define("column", places[across])

        self.line(f"{self.type_of(kernel.result)} results[{strips}][{width}];")
        with self.block(each):
            place()
            begin()
            self._compute_result(width, "results[s]", live)
        with self.block(each):
            place()
            self._count(width, False, live)
            self._store(width, "results[s]")

    def _compute_result(self, width: int, name: str, live: str = "") -> None:
        result = self.kernel.result
        self.strip(width, [result], lambda inside: self.line(f"{name}[e] = {self.known[result]};"), live=live)

    def _store(self, width: int, name: str) -> None:
        kernel, store = self.kernel, self.kernel.store
        if store.is_contiguous(kernel.columns):
            aligned = self.aligned(store, kernel.columns, width)
            self.line(f"STORE({width}, {aligned}, {self.address(store)}, {name}, count);")
        else:
            address = self.address(store, {kernel.columns: "(column + e)"})
            self.line(f"UNROLL for (int e = 0; e < {width}; ++e) if (e < count) *({address}) = {name}[e];")

    def _is_run(self, access: Access) -> bool:
        """Whether a strip's elements are neighbours in memory."""
        columns = self.kernel.columns
        same_row = access.lookup is None or columns not in self.kernel.varies[access.lookup.index]
        return access.is_contiguous(columns) and same_row and columns not in symbols(*access.forms[1:])

    def aligned(self, access: Access, axis: Axis, width: int) -> str:
        """Whether runs of this width along the axis are sure to start on a boundary."""
        starts = [access.offset - axis * access.stride(axis), *([access.lookup.stride] if access.lookup else [])]
        step = min(width, 16 // self.kernel.slots[access.slot].itemsize)
        return str(all(is_multiple(start, step) for start in starts)).lower()

    def _load_run(self, i: int, load: Load, width: int) -> None:
        address, count = self.address(load.access), guarded("count", self.within(load.access))
        if load.access.lookup:
            address, count = f"{address} + {self._look_up(i, load.access, None)}", f"at{i} < 0 ? 0 : count"
        self.line(f"{self.type_of(i)} v{i}[{width}];")
        self.line(f"LOAD({width}, {self.aligned(load.access, self.kernel.columns, width)}, v{i}, {address}, {count});")
        self.known[i] = f"v{i}[e]"

    def _look_up(self, i: int, access: Access, inside: str | None) -> str:
        """Defines `at{i}`, which is negative if there is nothing to read, and gives the offset that it adds."""
        assert access.lookup
        checked = f"checked_index({self.known[access.lookup.index]}, {self.size(access.lookup.limit)}, fault)"
        self.define(f"at{i}", f"{inside} ? {checked} : -1" if inside else checked)
        return f"at{i} * {self.size(access.lookup.stride)}"

    def _compute(self, i: int, names: Mapping[Symbol, str], inside: str | None) -> None:
        body = self.kernel.body
        match value := body[i]:
            case AffineIndex():
                text = self.size(value.value, names)
            case Convert(dtype, operand):
                text = converted(self.known[operand], body[operand].dtype, dtype)
            case Apply(_, fn, operands):
                text = applied(fn, body[operands[-1]].dtype, [self.known[operand] for operand in operands])
            case Load(_, access) if access.lookup:
                text = f"at{i} < 0 ? 0 : *({self.address(access, names)} + {self._look_up(i, access, inside)})"
            case Load(_, access):
                text = guarded(f"*({self.address(access, names)})", [inside, *self.within(access, names)])
            case _:
                raise AssertionError(f"the schedule must provide {value}")
        self.line(f"const {self.type_of(i)} v{i} = {text};")
        self.known[i] = f"v{i}"


def guarded(value: str, conditions: Sequence[str | None]) -> str:
    """Zero unless all hold."""
    return f"{test} ? {value} : 0" if (test := " && ".join(filter(None, conditions))) else value


def unrolled(name: str, count: int) -> str:
    return f"UNROLL for (int {name} = 0; {name} < {count}; ++{name})"


def _magnitude(size: Size) -> int:
    """A bound on every partial sum and product that evaluating a size involves."""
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


def require_multiples(schedule: object, **units: int) -> None:
    for name, unit in units.items():
        if type(value := getattr(schedule, name)) is not int or value <= 0 or value % unit:
            kind = "integer" if unit == 1 else f"multiple of {unit}"
            raise ConfigError(f"the {name} of {type(schedule).__name__} must be a positive {kind}, not {value!r}")
