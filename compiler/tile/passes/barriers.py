"""Barrier insertion: separates each write to shared memory from the other threads' accesses to the same bytes."""

from dataclasses import dataclass, replace

from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Block, Memory, Op, Program, accesses, walk


@dataclass(frozen=True)
class _Pending:
    """The buffers that have been read and written since the last barrier."""

    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()

    def __or__(self, other: "_Pending") -> "_Pending":
        return _Pending(self.read | other.read, self.written | other.written)


def insert_barriers(program: Program) -> Program:
    """Inserts the barriers that shared memory needs.

    It runs after allocation. A pipeline orders the accesses to its own buffers, and has a barrier in each step.
    """
    shared = {name: x for name, x in program.buffers.items() if x.shape and x.memory is Memory.SHARED}

    def overlap(some: frozenset[str], others: frozenset[str]) -> bool:
        pairs = ((shared[a], shared[b]) for a in some for b in others)
        return any(a.start < b.start + b.nbytes and b.start < a.start + a.nbytes for a, b in pairs)

    def touched(ops: list[Op], ignored: frozenset[str]) -> _Pending:
        sides = [{x.buffer for op in ops for x in accesses(op)[side]} & shared.keys() for side in (0, 1)]
        return _Pending(*(frozenset(side) - ignored for side in sides))

    def visit(block: Block, pending: _Pending, staged: frozenset[str]) -> tuple[Block, _Pending]:
        result: list[Op] = []
        for op in block:
            own = touched([op], staged)
            if isinstance(op, ir.Pipeline):
                own = _Pending(written=frozenset(op.buffers) & shared.keys())
            elif op.bodies and not (inside := touched(list(walk([op])), staged)).written:
                own = inside  # One barrier before it serves all its iterations.
            if overlap(own.read | own.written, pending.written) or overlap(own.written, pending.read):
                result.append(ir.Barrier())
                pending = _Pending()
            match op:
                case ir.Pipeline():
                    consume, after = visit(op.consume, _Pending(), staged | own.written)
                    op, own = replace(op, consume=consume), after | _Pending(read=own.written)
                case ir.Loop() if own == _Pending():
                    body, own = visit(op.body, pending | visit(op.body, pending, staged)[1], staged)
                    op = replace(op, body=body)
                case ir.When() if own == _Pending():
                    (body, one), (otherwise, other) = (visit(x, pending, staged) for x in op.bodies)
                    op, own = op.with_bodies(body, otherwise), one | other
            result.append(op)
            pending |= own
        return tuple(result), pending

    return replace(program, body=visit(program.body, _Pending(), frozenset())[0]) if shared else program
