"""Software pipelining and double buffering.

Dispatch is in order, so a tile's long run of vector instructions would hold up the loads and products of the next. Each
loop is therefore rotated: an iteration dispatches the front phase of its own tile, then the back phase of the tile
before. The back phase works from latched copies of the loop's registers, so it needs no look-ahead through nested,
dynamic loops, and it is a routine, so that draining the pipeline costs no second copy of it.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from tandem.backends.chip.ir import (
    Invoke,
    Let,
    Loop,
    Op,
    Pipeline,
    Routine,
    Statement,
    Tile,
    Variable,
    When,
    map_ops,
    nest,
    substituted,
    walk,
)
from tandem.compiler.symbolic import Size, Symbol
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Opcode

_MOVERS = (Opcode.LOAD, Opcode.STORE, Opcode.MATMUL)


def double_buffered(
    name: str, body: Sequence[Statement], tiles: Set[Tile], config: ChipConfig
) -> tuple[Variable, list[Statement]]:
    """Gives the tiles twins, and returns the base register that picks between them: 0, or the size of a bank."""
    phase = Variable(f"{name}_phase", max=config.bank_bytes)
    for tile in tiles:
        tile.doubled = True

    def through_phase(op: Op) -> Op:
        moved = {name: replace(use, offset=phase) for name, use in op.uses.items() if use.tile in tiles}
        return replace(op, fields={**op.fields, **moved})

    return phase, map_ops(body, through_phase)


def rotate_loops(body: Sequence[Statement], config: ChipConfig) -> list[Statement]:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Pipeline):
            result += _rotated(statement, config)
        elif isinstance(statement, Loop):
            result.append(replace(statement, body=rotate_loops(statement.body, config)))
        else:
            result.append(statement)
    return result


def _rotated(pipeline: Pipeline, config: ChipConfig) -> list[Statement]:
    body = [*pipeline.front, *pipeline.back]
    moved = {use.tile for op in walk(body) if op.opcode in _MOVERS for use in op.uses.values() if not use.tile.doubled}
    phase, body = double_buffered("tile", body, moved, config)
    front, back = body[: len(pipeline.front)], body[len(pipeline.front) :]
    changing = [phase, *(x for loop in pipeline.ranges for x in (loop.index, loop.tail) if x is not None)]
    latches: dict[Symbol, Size] = {x: Variable(f"previous_{x.name}", min=x.min, max=x.max) for x in changing}
    routine = Routine(map_ops(back, lambda op: substituted(op, latches)))
    pending = Variable("pending", max=1)
    finish = When(pending, [Invoke(routine)])
    advance = [Let(latch, x) for x, latch in latches.items() if isinstance(latch, Symbol)]
    advance += [Let(pending, 1), Let(phase, config.bank_bytes - phase)]
    return [Let(pending, 0), Let(phase, 0), *nest(pipeline.ranges, [*front, finish, *advance]), finish, routine]
