"""Dead code elimination, which tidies what the builders and the removal of masks leave."""

from dataclasses import replace

from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Block, Op, Program, Tile, Variable, dimensions_of

_PURE = (ir.Constant, ir.Index, ir.Map, ir.Cast, ir.Where, ir.Extract, ir.Load, ir.Reduce)


def eliminate_dead_code(program: Program) -> Program:
    return replace(program, body=_live(program.body, set()))


def _live(block: Block, read: set[str]) -> Block:
    """Drops the pure definitions that nothing after them reads. It adds what the rest read to `read`."""
    kept: list[Op] = []
    for op in reversed(block):
        if isinstance(op, _PURE) and op.result.name not in read:
            continue
        extents = (x.extent for x in dimensions_of(tuple(op.parts), getattr(op, "result", ())))
        read |= {x.name for x in (*op.parts, *extents) if isinstance(x, Tile | Variable)}
        if op.bodies:
            op = op.with_bodies(*reversed([_live(body, read) for body in reversed(op.bodies)]))
        kept.append(op)
    return tuple(reversed(kept))
