"""The generator for attention. Scores stay in the scratchpad, and keys of any number stream past a tile of queries.

While the vector unit weighs one block of scores, the array makes the next block and applies the last one's weights. A
tile of results is finished only when the next has its first weights, so the vector unit never waits for the array.
"""

import math
from dataclasses import replace

from tandem.backends.chip.codegen import instruction_selection
from tandem.backends.chip.codegen.banks import in_place
from tandem.backends.chip.codegen.instruction_selection import FORMATS
from tandem.backends.chip.codegen.ir import (
    Let,
    LoopRange,
    Op,
    PipelinedLoop,
    SramTile,
    Statement,
    Use,
    Variable,
    When,
    latched,
    substituted,
)
from tandem.backends.chip.codegen.tile_body import TileBody, TileGeometry
from tandem.backends.chip.codegen.transfers import TileAxis, even_tiles, operand_load
from tandem.backends.chip.codegen.vector_expressions import BroadcastKind, SramValue, constant, op
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import Access, AttentionKernel
from tandem.compiler.ir.symbolic import maximum, minimum, round_up, substitute, vmax, vmin
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Format, Lane, Opcode, Reduction, Sticky


class Unfused(Exception):
    """The chip cannot run some attention as one kernel: it does not fit, or is more than one softmax of one product."""


def widest_head(config: ChipConfig) -> int:
    return min(config.bank_bytes // 4 // config.array // 2, 256)


def tiled_attention(kernel: AttentionKernel, config: ChipConfig, capacity: int, precision: DType) -> list[Statement]:
    """`capacity` is how many 32-bit words a tile may hold."""
    lanes, lets, weighing = config.array, list[Statement](), kernel.weighing
    if len(kernel.scores) != 1 or not (kernel.attended[1].softmax and kernel.attended[1].values):
        raise Unfused
    (at, attended), ((scored, score),) = kernel.attended, kernel.scores.items()
    assert attended.values
    deep, wide, queries, keys = (
        int(round_up(max(vmax(axis.extent), 1), lanes))
        for axis in (score.depth, kernel.columns, kernel.rows, kernel.key)
    )
    longest = max(min(keys, 2 * capacity // max(deep, wide), math.isqrt(2 * capacity)) // lanes, 1) * lanes
    tallest = max(min(queries, capacity // max(longest, deep, wide)) // lanes, 1) * lanes
    down, along = even_tiles(kernel.rows, tallest, lanes, lets), even_tiles(weighing.columns, longest, lanes, lets)
    rows, key = replace(down, step=tallest), along.axis
    block = TileAxis(key, longest, along.count if vmin(key.extent) > 0 else minimum(along.count, key.extent))
    depth, columns = (
        TileAxis(score.depth, deep, score.depth.extent),
        TileAxis(kernel.columns, wide, kernel.columns.extent),
    )

    def operand(access: Access, first: TileAxis, second: TileAxis) -> tuple[Op, Use, int, bool]:
        format, moved = (
            FORMATS[kernel.slots[access.slot]],
            access.map_offset(lambda x: substitute(x, {kernel.key: key})),
        )
        tile = SramTile(format, int(first.step * second.step) * format.size)
        load, pitch, transposed = operand_load(kernel, moved, tile, first, second)
        return load, Use(tile), pitch, transposed

    def multiply(
        to: SramValue,
        a: tuple[Use, int, bool],
        b: tuple[Use, int, bool],
        sides: tuple[TileAxis, TileAxis],
        **more: object,
    ) -> Op:
        counts = {"rows": rows.count, "columns": sides[0].count, "depth": sides[1].count}
        fields = {
            "to": Use(to.tile),
            "a": a[0],
            "b": b[0],
            **counts,
            "a_transposed": a[2],
            "b_transposed": b[2],
            "infinities": True,
            **more,
        }
        return Op(Opcode.MATMUL, fields, {Sticky.TO_PITCH: sides[0].step, Sticky.A_PITCH: a[1], Sticky.B_PITCH: b[1]})

    q, k, v = (
        operand(score.of_row, rows, depth),
        operand(score.of_key, depth, block),
        operand(attended.values, block, columns),
    )
    weigher = TileBody(weighing, TileGeometry(rows, block, tallest * longest, config, True), precision)
    finisher = TileBody(kernel, TileGeometry(rows, columns, tallest * wide, config, True), precision)
    scores, sums = (
        SramValue(x.geometry.tile(BroadcastKind.BOTH, Format.W32), BroadcastKind.BOTH) for x in (weigher, finisher)
    )
    peak, total, inverse = (
        SramValue(weigher.geometry.tile(BroadcastKind.ROWS, Format.W32), BroadcastKind.ROWS) for _ in range(3)
    )
    starts = When(
        1 - key, [weigher.vector(Lane.MOVE, x, constant(first)) for x, first in ((peak, -math.inf), (total, 0.0))]
    )

    weigher.terms[scored] = scores
    logits, exp = weigher.term(attended.operand), instruction_selection.select(Fn.EXP, dtypes.float32, precision)
    before = weigher.accumulator(peak)
    weigher.reduce(Reduction.FMAX, logits, peak)
    shift = op(Lane.SELECT, 0.0, peak, op(Lane.FEQ, peak, -math.inf))
    weights = SramValue(
        weigher.tile_of(exp(op(Lane.FSUB, logits, shift)), BroadcastKind.BOTH, v[1].tile.format), BroadcastKind.BOTH
    )
    decay = weigher.materialize(exp(op(Lane.FSUB, before, shift)))
    weigher.back.append(weigher.vector(Lane.FMUL, total, total, decay))
    weigher.reduce(Reduction.FADD, weights, total)
    assert isinstance(decay, SramValue)
    weighs = in_place(weigher.back, {x.tile for x in (peak, total, weights, decay)})

    finisher.terms[at] = op(Lane.FMUL, sums, inverse)
    finisher.store_all()
    batches = [LoopRange(axis, None, axis.extent, 1) for axis in kernel.axes[:-2]]
    latches, copying = latched([*kernel.axes[:-1], rows.count], "finished")
    owed = Variable("owed", max=1)
    finish = When(owed, substituted([*finisher.front, *finisher.work], latches))
    closing = [weigher.vector(Lane.RECIP, inverse, inverse if attended.safe else total)]
    if attended.safe:  # A fully masked row has a total of 0, and any other at least 1.
        closing.insert(0, weigher.vector(Lane.FMAX, inverse, total, constant(1.0)))

    front: list[Statement] = [
        When(1 - key, [q[0]]),
        k[0],
        multiply(scores, q[1:], k[1:], (block, depth)),
        *weigher.front,
    ]
    back: list[Statement] = [
        v[0],
        starts,
        *weighs,
        When(key, [finisher.vector(Lane.FMUL, sums, sums, decay)]),
        When(1 - key, [finish]),
        multiply(sums, (Use(weights.tile), longest, False), v[1:], (columns, block), accumulate=key),
        *[When(1 - key.extent, [finisher.vector(Lane.MOVE, sums, constant(0))])] * (vmin(key.extent) == 0),
        When(key + block.count + 1 - kernel.key.extent, [*closing, *copying, Let(owed, 1)]),
    ]
    blocks = replace(along.range, total=maximum(kernel.key.extent, 1))  # With no keys, the results are zeros.
    single_buffered = {use.tile for x in (q[0], k[0], v[0], *finisher.front, *finisher.back) for use in x.uses.values()}
    pipeline = PipelinedLoop([*batches, down.range, blocks], front, back, single_buffered | {weights.tile})
    zeroed = [score.depth, kernel.columns, owed, *(x.variable for x in copying)]
    return [*lets, *(Let(x, 0) for x in zeroed), pipeline, finish]
