"""Evaluates a kernel's values on a tile. Pointwise kernels, prologues and epilogues are all made of this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cache
from typing import TypeAlias

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import (
    Access,
    AffineIndex,
    Apply,
    Axis,
    Convert,
    IndirectIndex,
    Literal,
    Load,
    Value,
    operands,
)
from tandem.compiler.ir.symbolic import Size, Symbol, bounds, substitute, symbols
from tandem.compiler.tile import ir
from tandem.compiler.tile.builder import Builder, Span
from tandem.compiler.tile.ir import Address, Less, Mask, Op, Tile, Variable, in_registers

Binding: TypeAlias = Mapping[Axis, Span]
"""Where a tile lies along each of a kernel's axes."""
_INDEX_TYPES = (dtypes.int32, dtypes.int64)
_SMALL = 2**29
"""The sum of two numbers below this fits 32 bits."""


def unravelled(b: Builder, flat: Size, axes: Sequence[Axis], valid: Mask = ()) -> dict[Axis, Span]:
    """Binds axes to a row-major position among them."""
    indices = b.unravel(flat, {axis.name: axis.extent for axis in axes})
    return {axis: Span(index, valid) for axis, index in zip(axes, indices, strict=True)}


class Body:
    """A kernel's values at one binding of its axes. Each is emitted once, when it is first needed."""

    def __init__(self, b: Builder, binding: Binding, values: Sequence[Value] | None = None) -> None:
        self._b, self.binding, self._values = b, binding, b.kernel.body if values is None else values
        self._positions: dict[Symbol, Size] = {axis: span.position for axis, span in binding.items()}
        self.tiles: dict[int, Tile] = {}
        """The values so far. A builder adds those that only it can compute, such as a matmul's accumulator."""
        self._valid: dict[int, Mask] = {}
        self._indices: dict[int, Size] = {}
        """The integer values that are small symbolic sizes. Arithmetic on them stays symbolic, and so in 32 bits."""
        self._checked: dict[tuple[int, Size], Variable] = {}
        self._load: Callable[[Address, Mask, Mask], Tile] = b.load

    def reusing_loads(self) -> "Body":
        """Returns the body, after which it and all that `at` makes of it emit equal loads once. They share a scope."""
        load = cache(self._b.load)
        self._load = lambda address, mask, valid: load(address, tuple(x for x in mask if not x.always_holds()), valid)
        return self

    def at(self, more: Binding) -> "Body":
        """Returns the body with more axes bound. It shares the values so far, which cannot depend on those."""
        inner = copy(self)
        inner.binding = {**self.binding, **more}
        inner._positions = self._positions | {axis: span.position for axis, span in more.items()}
        inner.tiles, inner._valid, inner._checked = dict(self.tiles), dict(self._valid), dict(self._checked)
        inner._indices = dict(self._indices)
        return inner

    def size(self, form: Size) -> Size:
        return substitute(form, self._positions)

    def valid(self, axes: Iterable[Symbol]) -> Mask:
        """Returns the mask of the elements that exist along these axes."""
        wanted = set(axes)
        return _joined(*(span.valid for axis, span in self.binding.items() if axis in wanted))

    def evaluate(self, *targets: int) -> list[Tile]:
        """Emits what the targets need, loads first, so that each load starts before any is waited for."""
        wanted = set(targets) - self.tiles.keys()
        for i in reversed(range(max(wanted, default=0) + 1)):
            if i in wanted:
                wanted.update(x for x in operands(self._values[i]) if x not in self.tiles)
        with self._b.block() as ops:
            for i in sorted(wanted):
                self.tiles[i] = self._emit(i)
        self._b.ops += _loads_first(ops)
        return [self.tiles[i] for i in targets]

    def store(self, stores: Sequence[tuple[int, Access]]) -> None:
        """Computes every value before it stores any, since an output may lie over an input."""
        for tile, (_, access) in zip(self.evaluate(*(i for i, _ in stores)), stores, strict=True):
            address, mask, valid = self.locate(access)
            self._b.store(address, tile, _joined(mask, valid, self.valid(self.binding)))

    def locate(self, access: Access) -> tuple[Address, Mask, Mask]:
        """Returns an access's address, the mask outside which it reads zero, and the mask of what exists."""
        offset, mask = self.size(access.offset), list[Less]()
        for form, limit in access.bounds:
            position = self.size(form)
            mask += [Less(-1, position), Less(position, limit)]
        valid = self.valid(symbols(*access.forms))
        if access.indirect:
            index = self.checked(access.indirect)
            offset, valid = offset + index * access.indirect.stride, (*valid, Less(-1, index))
        return Address(ir.argument(access.slot), (offset,)), tuple(mask), valid

    def checked(self, indirect: IndirectIndex) -> Variable:
        """Returns an indirect index within its limit, or -1 where there is nothing to access."""
        if (key := (indirect.index, indirect.limit)) not in self._checked:
            b, (index,), valid = self._b, self.evaluate(indirect.index), self._valid.get(indirect.index, ())
            result = b.emit(
                ir.CheckIndex(b.new_tile(b.index_type, index, valid, name="at"), index, indirect.limit, valid)
            )
            self._checked[key] = b.variable(result, indirect.limit, least=-1)
        return self._checked[key]

    def _emit(self, i: int) -> Tile:
        b, value = self._b, self._values[i]
        self._valid[i] = _joined(*(self._valid.get(x, ()) for x in operands(value)))
        match value:
            case Literal(dtype):
                if dtype in _INDEX_TYPES and abs(int(value.value)) < _SMALL:
                    self._indices[i] = int(value.value)
                return b.emit(ir.Constant(b.new_tile(dtype), value))
            case AffineIndex(dtype, form):
                self._valid[i] = self.valid(symbols(form))
                return self._index(i, self.size(form), dtype)
            case Apply(dtype, Fn.ADD | Fn.SUB as fn, (x, y)) if x in self._indices and y in self._indices:
                return self._index(i, self._indices[x] + self._indices[y] * (1 if fn is Fn.ADD else -1), dtype)
            case Apply(dtype, Fn.LT | Fn.LE as fn, (x, y)) if x in self._indices and y in self._indices:
                less = Less(self._indices[x], self._indices[y] + (1 if fn is Fn.LE else 0))
                return b.where((less,), b.constant(True, dtype), False)
            case Convert(dtype, operand) if dtype in _INDEX_TYPES and operand in self._indices:
                return self._index(i, self._indices[operand], dtype)
            case Convert(dtype, operand):
                return b.cast(self.tiles[operand], dtype)
            case Apply(dtype, fn, indices):
                tiles = tuple(self.tiles[x] for x in indices)
                return b.emit(ir.Map(b.new_tile(dtype, tiles), fn, tiles))
            case Load(_, access):
                address, mask, self._valid[i] = self.locate(access)
                return self._load(address, mask, self._valid[i])
        raise AssertionError(f"the kernel's builder must provide {value}")

    def _index(self, i: int, size: Size, dtype: DType) -> Tile:
        if dtype in _INDEX_TYPES and max(map(abs, bounds(size))) < _SMALL:
            self._indices[i] = size
        return self._b.index(size, dtype)


def _joined(*masks: Mask) -> Mask:
    return tuple({id(x): x for mask in masks for x in mask}.values())


def _loads_first(ops: Sequence[Op]) -> list[Op]:
    """Orders definitions by the registers that they span, and within that puts the loads that can go first first."""
    ranks: dict[str, tuple[int, list[int], bool]] = {}
    for op in ops:
        assert isinstance(op, ir.Definition)
        numbers = [x.number for x in in_registers(op.result.dimensions)]
        early = (len(numbers), numbers, False)
        is_free = isinstance(op, ir.Load) and all(ranks[x] <= early for x in op.reads if x in ranks)
        ranks[op.result.name] = (len(numbers), numbers, not is_free)
    return [op for _, op in sorted(zip(ranks.values(), ops, strict=True), key=lambda pair: pair[0])]
