"""Software pipelining and double buffering.

Dispatch is in order, so a tile's long run of vector instructions would hold up the loads and matmuls of the next. Each
loop is therefore rotated: an iteration dispatches the front phase of its own tile, then the back phase of the tile
before. The back phase works from latched copies of the loop's registers, so it needs no look-ahead through nested,
dynamic loops, and it is called as a routine, so that draining the pipeline costs no second copy of it.
"""

from collections.abc import Sequence
from dataclasses import replace

from tandem.backends.chip.codegen.ir import (
    Coroutine,
    ForLoop,
    Invoke,
    Let,
    PipelinedLoop,
    Statement,
    Variable,
    When,
    latched,
    nest,
    shifted,
    substituted,
    walk,
)
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Opcode

_DOUBLE_BUFFERED = (Opcode.LOAD, Opcode.STORE, Opcode.MATMUL)


def rotate_loops(body: Sequence[Statement], config: ChipConfig) -> list[Statement]:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, PipelinedLoop):
            result += _rotated(statement, config)
        elif isinstance(statement, ForLoop):
            result.append(replace(statement, body=rotate_loops(statement.body, config)))
        else:
            result.append(statement)
    return result


def _rotated(pipeline: PipelinedLoop, config: ChipConfig) -> list[Statement]:
    ops = walk([*pipeline.front, *pipeline.back])
    doubled = {
        use.tile for op in ops if op.opcode in _DOUBLE_BUFFERED for use in op.uses.values()
    } - pipeline.single_buffered
    for tile in doubled:
        tile.copies = 2
    phase, pending = Variable("phase", max=config.bank_bytes), Variable("pending", max=1)
    front, back = (shifted(part, dict.fromkeys(doubled, phase)) for part in (pipeline.front, pipeline.back))
    indices = (x for loop in pipeline.ranges for x in (loop.index, loop.tail))
    latches, advance = latched([phase, *indices, *(x.variable for x in pipeline.preheader if isinstance(x, Let))])
    routine = Coroutine(substituted(back, latches))
    finish = When(pending, [Invoke(routine)])
    advance += [Let(pending, 1), Let(phase, config.bank_bytes - phase)]
    iteration: list[Statement] = [*front, finish, *advance]
    if pipeline.guard != 1:
        iteration = [When(pipeline.guard, iteration)]
    *outer, innermost = pipeline.ranges
    loops = nest(outer, [*pipeline.preheader, ForLoop(innermost, iteration)])
    return [Let(pending, 0), Let(phase, 0), *loops, finish, routine]
