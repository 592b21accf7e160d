"""The verifier of tile programs. It checks what every pass, the renderers and the interpreter may assume."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import MEANINGS, Fn
from tandem.compiler.ir.graph import is_verifying
from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import (
    Address,
    Block,
    Dimension,
    Layout,
    Memory,
    Op,
    Program,
    Tile,
    Variable,
    dimensions_of,
)

_GIVEN = (ir.TILE, ir.CONSUMER)
"""The scalars that no operation defines: the block's number, and after warp specialisation the consumer's."""
_CHANGES = (ir.Assign, ir.Dot)
"""The operations whose result may exist already."""


def verified(program: Program) -> Program:
    """Returns the program, after verifying it if TANDEM_VERIFY is set, as it is in the tests."""
    if is_verifying():
        verify(program)
    return program


def verify(program: Program) -> None:
    """Checks a tile program, and raises AssertionError with the operation at fault.

    A failure is a bug in whatever built the program.
    """
    _Verifier(program).block(program.body, _Scope(set(_GIVEN)))


@dataclass
class _Scope:
    tiles: set[str]
    staged: set[str] = field(default_factory=set)
    """The buffers whose stage is chosen."""
    is_uniform: bool = True
    """Whether all the block's threads get here, or none."""


class _Verifier:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._types: dict[str, Tile] = {}
        self._dimensions: dict[str, Dimension] = {}

    def block(self, block: Block, outer: _Scope) -> None:
        scope, defined = _Scope(set(outer.tiles), set(outer.staged), outer.is_uniform), set[str]()
        for op in block:
            try:
                self._check(op, scope, defined)
            except AssertionError as error:
                result = f" of {op.result.name}" if isinstance(op, ir.Definition) else ""
                raise AssertionError(f"{type(op).__name__}{result}: {error}") from None
            if op.bodies:
                inner = self._enter(op, scope)
                for body in op.bodies:
                    self.block(body, inner)
            elif isinstance(op, ir.Definition):
                scope.tiles.add(op.result.name)
                defined.add(op.result.name)
            elif isinstance(op, ir.UseStage):
                scope.staged.update(op.buffers)

    def _enter(self, op: Op, scope: _Scope) -> _Scope:
        """Returns the scope of an operation's bodies.

        A pipeline's producer and consumer run at different steps, so neither sees the other's tiles.
        """
        tiles = scope.tiles | ({op.result.name} if isinstance(op, ir.Definition) else set())
        staged = scope.staged | set(self._program.buffers if isinstance(op, ir.Pipeline) else ())
        return _Scope(tiles, staged, scope.is_uniform and not dimensions_of(tuple(op.parts)))

    def _check(self, op: Op, scope: _Scope, defined: set[str]) -> None:
        used: dict[str, Dimension] = {}
        for part in op.parts:
            if isinstance(part, Dimension):
                used[part.name] = self._dimension(part)
            elif isinstance(part, Tile | Variable):
                tile = self._tile(part if isinstance(part, Tile) else part.tile)
                is_own_step = isinstance(op, ir.Pipeline) and tile == op.result
                assert tile.name in scope.tiles or is_own_step, f"{tile.name} is not in scope"
                assert tile is part or tile.dtype in dtypes.INTEGERS, f"{tile.name} stands in a size, but is no integer"
                for x in tile.dimensions:
                    used[x.name] = x
        if isinstance(op, ir.Definition):
            result = self._tile(op.result)
            assert result.name not in defined or isinstance(op, _CHANGES), "it is defined twice in one scope"
            for x in result.dimensions:
                if isinstance(x.extent, Variable):
                    assert x.extent.name in scope.tiles, f"the extent of {x.name} is not in scope"
            assert not (isinstance(op, ir.Dot) and op.accumulates) or result.name in scope.tiles, "it is not in scope"
            _check_dimensions(op, used)
        elif not op.bodies and any(ir.accesses(op)):
            _check_thread_bits(used.values())
        if op.bodies:
            assert not ir.in_registers(used.values()), "its control flow varies along a register dimension"
            assert not (used and isinstance(op, ir.Pipeline)), "its steps differ between threads"
        assert scope.is_uniform or not _is_collective(op), "not every thread gets here"
        reads, writes = ir.accesses(op)
        for address in (*reads, *writes, *([op.address] if isinstance(op, ir.Prefetch) else [])):
            self._check_address(address, scope)
        self._check_types(op)
        if isinstance(op, ir.Load | ir.Store | ir.AsyncCopy) and op.vector:
            along = {x.name for x in ir.in_registers(used.values())}
            assert all(x.name in along for x in op.vector.layout), "its vector is not along its register dimensions"

    def _dimension(self, x: Dimension) -> Dimension:
        if (known := self._dimensions.get(x.name)) is None:
            threads = self._program.threads
            assert isinstance(x.extent, int) or threads == 1, f"the extent of {x.name} is not a constant"
            assert x.stride * x.capacity <= threads, f"{x.name} needs more than {threads} threads"
            self._dimensions[x.name] = x
        else:
            assert known is x or known == x, f"two dimensions are named {x.name}"
        return x

    def _tile(self, tile: Tile) -> Tile:
        if (known := self._types.get(tile.name)) is None:
            for x in tile.dimensions:
                self._dimension(x)
            is_sorted = all(a.number < b.number for a, b in pairwise(tile.dimensions))
            assert is_sorted, f"the dimensions of {tile.name} are out of order"
            _check_thread_bits(tile.dimensions)
            self._types[tile.name] = tile
        else:
            assert known is tile or known == tile, f"{tile.name} has two types"
        return tile

    def _check_address(self, address: Address, scope: _Scope) -> None:
        name = address.buffer
        assert name in self._program.buffers, f"there is no buffer {name}"
        buffer = self._program.buffers[name]
        assert len(address.index) == max(len(buffer.shape), 1), f"{name} takes {max(len(buffer.shape), 1)} indices"
        assert buffer.stages == 1 or name in scope.staged, f"no stage of {name} is chosen"

    def _check_types(self, op: Op) -> None:
        buffers = self._program.buffers
        match op:
            case ir.Map(result, fn, operands):
                meaning = MEANINGS[fn]
                assert len(operands) == meaning.arity, f"{fn.name} takes {meaning.arity} operands"
                if fn is Fn.SELECT:
                    _same_type(operands[0].dtype, dtypes.bool_)
                    operands = operands[1:]
                _same_type(*(x.dtype for x in operands))
                _same_type(result.dtype, dtypes.bool_ if meaning.compares else operands[0].dtype)
            case ir.Load(result, address):
                _same_type(result.dtype, buffers[address.buffer].dtype)
            case ir.Store(address, value) | ir.Atomic(_, address, value):
                _same_type(value.dtype, buffers[address.buffer].dtype)
            case ir.Constant(result, value):
                _same_type(result.dtype, value.dtype)
            case ir.Where(result, _, then, otherwise):
                _same_type(result.dtype, then.dtype, otherwise.dtype)
            case ir.Assign() | ir.Extract() | ir.Reduce() | ir.ReduceScatter() | ir.Scan() | ir.Shuffle():
                _same_type(op.result.dtype, op.operand.dtype)
            case ir.CheckIndex(result, operand):
                assert operand.dtype in dtypes.INTEGERS, f"{operand.name} is no integer"
                _same_type(result.dtype, self._program.index_type)
            case ir.Loop(result) | ir.Pipeline(result):
                _same_type(result.dtype, self._program.index_type)
            case ir.AsyncCopy(address, source):
                target, origin = buffers[address.buffer], buffers[source.buffer]
                assert (origin.memory, target.memory) == (Memory.GLOBAL, Memory.SHARED), "it copies global to shared"
                _same_type(target.dtype, origin.dtype)
            case ir.Dot(result, lhs, rhs, instruction=None):
                assert isinstance(lhs, Tile) and isinstance(rhs, Tile), "only an instruction reads buffers"
                _same_type(result.dtype, lhs.dtype, rhs.dtype)
            case ir.Dot(result, instruction=ir.MatrixInstruction() as instruction):
                _same_type(result.dtype, instruction.accumulator)
                for buffer in (buffers[x.buffer] for x in ir.accesses(op)[0]):
                    if buffer.shape:
                        _same_type(buffer.dtype, instruction.operands)


def _same_type(first: dtypes.DType, *others: dtypes.DType) -> None:
    for other in others:
        assert other == first, f"it mixes {first} and {other}"


def _check_dimensions(op: ir.Definition, used: dict[str, Dimension]) -> None:
    """Operands broadcast to the result, apart from the dimensions that the operation removes."""
    removed: Layout = ()
    match op:
        case ir.Reduce():
            removed = op.over
            _check_thread_bits(used.values())
        case ir.Extract():
            removed = op.dimensions
            assert ir.in_registers(removed) == removed, "it indexes a dimension across threads"
            assert len(op.indices) == len(removed), "it needs one index for each dimension"
        case ir.Shuffle(old=(lane, register), new=(new_register, new_lane)):
            removed = op.old
            assert lane.stride == new_lane.stride != 0, "its lane dimensions must lie on the same threads"
            assert register.stride == new_register.stride == 0, "its other dimensions must lie in registers"
            assert all(x.extent == 2 for x in (*op.old, *op.new)), "its dimensions must have an extent of 2"
        case ir.ReduceScatter(lane=lane, moved=moved):
            removed = (lane, *moved[:1])
            assert lane.stride, f"{lane.name} must lie across threads"
            assert [x.stride for x in moved] in ([], [0, lane.stride]), (
                f"it must move a register dimension to {lane.name}"
            )
            assert all(x.extent == 2 for x in (lane, *moved)), "its dimensions must have an extent of 2"
        case ir.Dot():
            removed = op.k
            assert op.instruction or ir.in_registers(removed) == removed, "its K lies across threads"
    kept = {x.name for x in op.result.dimensions}
    for x in removed:
        assert x.name not in kept, f"it keeps {x.name}"
    lacking = used.keys() - kept - {x.name for x in removed}
    assert op.bodies or not lacking, f"it lacks the dimensions {sorted(lacking)}"


def _check_thread_bits(dimensions: Iterable[Dimension]) -> None:
    """The dimensions across threads must be distinct digits of the thread's number."""
    across = sorted((x for x in dimensions if x.stride and x.max), key=lambda x: x.stride)
    for low, high in pairwise(across):
        assert high.stride % (low.stride * low.capacity) == 0, f"{low.name} and {high.name} lie on the same threads"


def _is_collective(op: Op) -> bool:
    """Whether an operation makes threads wait for each other."""
    match op:
        case ir.Reduce():
            return any(x.stride for x in op.over)
        case ir.Scan():
            return op.along.stride != 0
        case ir.Dot():
            return op.instruction is not None
    return isinstance(op, ir.Barrier | ir.Shuffle | ir.ReduceScatter | ir.Pipeline)
