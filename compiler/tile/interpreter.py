"""Runs tile programs on NumPy, so that the indexing and masking of GPU kernels can be checked without a GPU.

It is strict: an access outside its buffer is an error, whatever is undefined is poison, and an asynchronous copy lands
only when it is waited for.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.elementwise import MEANINGS, REDUCTIONS, identity
from tandem.compiler.ir.symbolic import Atom, PositivePart, Quotient, Size, Symbol, terms
from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Address, Block, Dimension, Layout, Mask, Op, Program, Tile, Variable, dimensions_of
from tandem.errors import IndexRangeError


def poison(dtype: DType) -> Array:
    """Returns the value with all bits set, which for floats is a NaN."""
    return np.frombuffer(b"\xff" * dtype.itemsize, dtype).reshape(())


@dataclass
class _Scope:
    tiles: dict[str, tuple[Array, Layout]] = field(default_factory=dict)
    stages: dict[str, int] = field(default_factory=dict)


class Interpreter:
    """Runs one block of a program at a time. `arguments` are flat arrays, which it changes in place."""

    def __init__(self, program: Program, arguments: Mapping[str, Array], sizes: Mapping[Symbol, int]) -> None:
        self.program, self.memory, self._sizes = program, dict(arguments), sizes
        self._scopes: list[_Scope] = []
        self._copies: deque[list[Callable[[], None]]] = deque([[]])

    @np.errstate(all="ignore")
    def run(self, tile: int) -> None:
        for name, buffer in self.program.buffers.items():
            if buffer.shape:
                self.memory[name] = np.full((buffer.stages, *buffer.shape), poison(buffer.dtype))
        self.block(self.program.body, {ir.TILE: tile})

    def block(self, ops: Block, scalars: Mapping[str, int] | None = None) -> None:
        self._scopes.append(_Scope({name: (np.array(x, np.int64), ()) for name, x in (scalars or {}).items()}))
        for op in ops:
            self.execute(op)
        self._scopes.pop()

    # Values. Each is an array with one axis for each of the dimensions `over`, of length 1 where it does not vary.

    def _shape(self, over: Layout) -> tuple[int, ...]:
        return tuple(self.scalar(x.extent) for x in over)

    def _owner(self, tile: Tile) -> _Scope | None:
        return next((scope for scope in reversed(self._scopes) if tile.name in scope.tiles), None)

    def tile(self, tile: Tile, over: Layout) -> Array:
        scope = self._owner(tile)
        assert scope, f"{tile.name} is not in scope"
        array, own = scope.tiles[tile.name]
        lengths = dict(zip((x.name for x in own), array.shape, strict=True))
        assert lengths.keys() <= {x.name for x in over}, f"{tile.name} has a dimension that its user lacks"
        return array.reshape([lengths.get(x.name, 1) for x in over])

    def size(self, size: Size, over: Layout) -> Array:
        result = np.zeros((1,) * len(over), np.int64)
        for monomial, factor in terms(size):
            term = np.array(factor, np.int64)
            for atom in monomial:
                term = term * self._atom(atom, over)
            result = result + term
        return result

    def _atom(self, atom: Atom, over: Layout) -> Array:
        match atom:
            case Dimension():
                return np.arange(self.scalar(atom.extent)).reshape([-1 if x == atom else 1 for x in over])
            case Variable():
                return self.tile(atom.tile, over).astype(np.int64)
            case Quotient(numerator, denominator):
                return np.asarray(self.size(numerator, over) // self.size(denominator, over))
            case PositivePart(value):
                return np.asarray(np.maximum(self.size(value, over), 0))
        assert isinstance(atom, Symbol)
        return np.array(self._sizes[atom], np.int64)

    def scalar(self, size: Size) -> int:
        return size if isinstance(size, int) else int(self.size(size, ()))

    def mask(self, mask: Mask, over: Layout) -> Array:
        result = np.ones(self._shape(over), bool)
        for less in mask:
            result &= self.size(less.position, over) < self.size(less.limit, over)
        return result

    def define(self, tile: Tile, value: Array, scope: _Scope | None = None) -> None:
        array = np.broadcast_to(np.asarray(value).astype(tile.dtype), self._shape(tile.dimensions))
        (scope or self._scopes[-1]).tiles[tile.name] = array, tile.dimensions

    # Memory.

    def array(self, buffer: str) -> Array:
        """Returns a buffer's elements, or those of the stage of it that is in use."""
        if not self.program.buffers[buffer].shape:
            return self.memory[buffer]
        return self.stage(buffer, next((x.stages[buffer] for x in reversed(self._scopes) if buffer in x.stages), 0))

    def stage(self, buffer: str, number: int) -> Array:
        return self.memory[buffer][number]  # type: ignore[no-any-return]

    def _index(self, address: Address, wanted: Array, over: Layout) -> tuple[Array, ...]:
        index = tuple(np.broadcast_to(self.size(x, over), wanted.shape)[wanted] for x in address.index)
        for positions, length in zip(index, self.array(address.buffer).shape, strict=True):
            if positions.size and not 0 <= positions.min() <= positions.max() < length:
                raise IndexError(f"{address} reaches from {positions.min()} to {positions.max()}, of {length}")
        return index

    def _load(self, address: Address, over: Layout, mask: Mask = (), valid: Mask = ()) -> Array:
        source, inside, exists = self.array(address.buffer), self.mask(mask, over), self.mask(valid, over)
        result = np.zeros(inside.shape, source.dtype)
        result[inside & ~exists] = poison(source.dtype)
        result[inside & exists] = source[self._index(address, inside & exists, over)]
        return result

    def _writer(self, address: Address, wanted: Array, over: Layout) -> Callable[[Array], None]:
        target, index = self.array(address.buffer), self._index(address, wanted, over)
        return lambda value: target.__setitem__(index, np.broadcast_to(value, wanted.shape)[wanted])

    # Operations.

    def execute(self, op: Op) -> None:
        match op:
            case ir.Loop(result, start, stop, step, _, body):
                for i in range(self.scalar(start), self.scalar(stop), self.scalar(step)):
                    self.block(body, {result.name: i})
            case ir.Pipeline(result, count, _, condition, produce, consume):
                for i in range(self.scalar(count)):
                    self.block(
                        (ir.When(condition, (*produce, ir.CommitCopies(), ir.WaitCopies(0), *consume)),),
                        {result.name: i},
                    )
            case ir.When(condition, body, otherwise):
                self.block(body if self.mask(condition, ()) else otherwise)
            case ir.Assign(result, operand):
                self.define(result, self.tile(operand, result.dimensions), self._owner(result))
            case ir.Dot(result):
                self.define(result, self._dot(op), self._owner(result) if op.accumulates else None)
            case ir.Definition(result):
                self.define(result, self._value(op, result.dimensions))
            case ir.Store(address, value, mask):
                over = dimensions_of(address, value, mask)
                self._writer(address, self.mask(mask, over), over)(self.tile(value, over))
            case ir.Atomic(fn, address, value, mask):
                wanted = self.mask(mask, over := dimensions_of(address, value, mask))
                terms = np.broadcast_to(self.tile(value, over), wanted.shape)[wanted]
                REDUCTIONS[fn].at(self.array(address.buffer), self._index(address, wanted, over), terms)
            case ir.AsyncCopy(address, source, mask):
                over = dimensions_of(address, source, mask)
                write = self._writer(address, self.mask((), over), over)
                write(poison(self.program.buffers[address.buffer].dtype))
                self._copies[-1].append(partial(write, self._load(source, over, mask)))
            case ir.CommitCopies():
                self._copies.append([])
            case ir.WaitCopies(pending):
                while len(self._copies) > pending + 1:
                    for land in self._copies.popleft():
                        land()
            case ir.UseStage(buffers, stage):
                self._scopes[-1].stages |= dict.fromkeys(buffers, self.scalar(stage))
            case ir.Prefetch(address, mask):
                self._load(address, dimensions_of(address, mask), mask)
            case ir.Barrier():
                pass
            case _:
                raise NotImplementedError(f"the interpreter cannot run {type(op).__name__}")

    def _value(self, op: ir.Definition, over: Layout) -> Array:
        match op:
            case ir.Constant(_, value):
                return value.value
            case ir.Index(_, value):
                return self.size(value, over)
            case ir.Map(_, fn, operands):
                return MEANINGS[fn].numpy(*np.broadcast_arrays(*(self.tile(x, over) for x in operands)))
            case ir.Cast(result, operand):
                return dtypes.convert(self.tile(operand, over), result.dtype)
            case ir.Where(_, mask, then, otherwise):
                return np.where(self.mask(mask, over), self.tile(then, over), self.tile(otherwise, over))
            case ir.Load(_, address, mask, valid):
                return self._load(address, over, mask, valid)
            case ir.CheckIndex(_, operand, limit, valid):
                index = self.tile(operand, over).astype(np.int64)
                wanted, end = self.mask(valid, over), self.scalar(limit)
                if (strays := np.broadcast_to(index, wanted.shape)[wanted & ((index < -end) | (index >= end))]).size:
                    raise IndexRangeError(strays[0], end)
                return np.where(wanted, np.where(index < 0, index + end, index), -1)
            case ir.Extract(_, operand, dimensions, indices):
                taken = {x.name: self.scalar(i) for x, i in zip(dimensions, indices, strict=True)}
                part = tuple(taken.get(x.name, slice(None)) for x in operand.dimensions)
                return np.asarray(self.tile(operand, operand.dimensions)[part])
            case ir.Shuffle(_, operand, old, new):
                whole = dimensions_of(operand, old)
                array = np.broadcast_to(self.tile(operand, whole), self._shape(whole))
                return array.transpose([whole.index(old[new.index(x)] if x in new else x) for x in over])
            case ir.ReduceScatter(_, operand, lane, moved):
                rest = [x for x in operand.dimensions if x != lane]
                summed = self.tile(operand, operand.dimensions).sum(operand.dimensions.index(lane))
                return np.asarray(summed).transpose([rest.index(moved[0] if x in moved else x) for x in over])
            case ir.Reduce(result, fn, operand, dimensions):
                whole = dimensions_of(operand, dimensions)
                array = np.broadcast_to(self.tile(operand, whole), self._shape(whole))
                reduce = MEANINGS[fn].numpy.reduce  # type: ignore[attr-defined]
                return np.asarray(
                    reduce(array, tuple(map(whole.index, dimensions)), initial=identity(fn, result.dtype))
                )
            case ir.Scan(result, fn, operand, along):
                array, axis = np.broadcast_to(self.tile(operand, over), self._shape(over)), over.index(along)
                shifted = np.insert(array, 0, identity(fn, result.dtype), axis)
                running: Array = MEANINGS[fn].numpy.accumulate(shifted, axis)  # type: ignore[attr-defined]
                return np.delete(running, -1, axis)
        raise NotImplementedError(f"the interpreter cannot run {type(op).__name__}")

    def _dot(self, op: ir.Dot) -> Array:
        result, operands = op.result, []
        numbers = {x.name: i for i, x in enumerate(dimensions_of(result, op.lhs, op.rhs, op.k))}
        for operand in (op.lhs, op.rhs):
            over = dimensions_of(operand, op.k)
            array = self.tile(operand, over) if isinstance(operand, Tile) else self._load(operand, over)
            if op.instruction and isinstance(operand, Tile):
                array = dtypes.convert(array, op.instruction.operands)
            operands += [
                np.broadcast_to(array.astype(result.dtype), self._shape(over)),
                [numbers[x.name] for x in over],
            ]
        kept = [x for x in result.dimensions if x in dimensions_of(op.lhs, op.rhs)]
        product = np.einsum(*operands, [numbers[x.name] for x in kept], optimize=True)  # type: ignore[call-overload]
        product = product.reshape([self.scalar(x.extent) if x in kept else 1 for x in result.dimensions])
        return np.asarray(product + self.tile(result, result.dimensions) if op.accumulates else product)
