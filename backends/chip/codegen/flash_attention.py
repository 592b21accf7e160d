"""The generator for flash attention: blocks of keys stream past a tile of queries, under an online softmax.

The scores never leave the scratchpad. While the vector unit turns one block of scores into weights, the array computes
QKᵀ for the next block and PV for the last. A tile of results is stored only when the next tile has its first weights,
so the vector unit never waits for the array. Blocks that the positions alone mask completely, as under a causal mask or
a sliding window, are skipped.
"""

import math
from dataclasses import dataclass, replace

from tandem.backends.chip.codegen import instruction_selection
from tandem.backends.chip.codegen.banks import in_place
from tandem.backends.chip.codegen.instruction_selection import FORMATS
from tandem.backends.chip.codegen.ir import (
    ForLoop,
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
from tandem.backends.chip.codegen.matmul import KStep, LoadedOperand
from tandem.backends.chip.codegen.tile_body import TileBody, TileGeometry
from tandem.backends.chip.codegen.transfers import TileAxis, even_tiles, operand_load
from tandem.backends.chip.codegen.vector_expressions import BroadcastKind, SramValue, constant, op
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import Access, AttentionKernel, Kernel
from tandem.compiler.ir.symbolic import Size, maximum, minimum, round_up, substitute, vmax, vmin
from tandem.compiler.tile.block_masks import block_masks
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Format, Lane, Reduction


class Unfused(Exception):
    """The chip cannot run some attention as one kernel: it does not fit, or is more than one softmax of one matmul."""


def max_head_size(config: ChipConfig) -> int:
    """Returns the largest head dimension that flash attention takes. Beyond it, the scores are materialised."""
    return min(config.bank_bytes // 4 // config.array // 2, 256)


@dataclass(frozen=True)
class _KeyBlocks:
    """The blocks of keys that one tile of queries visits. The sizes are expressions in the current block's start."""

    past_first: Size
    """This is 0 in the first block that is visited, and positive in the later ones."""
    is_last: Size
    """This is positive in the last block that is visited."""
    visited: Size = 1
    """This is positive in the blocks that are visited."""
    search: tuple[Statement, ...] = ()
    """These statements find the first and the last block, before the loop."""


def _key_blocks(score_mod: Kernel, queries: TileAxis, keys: TileAxis, blocks: LoopRange) -> _KeyBlocks:
    """Skips the fully masked blocks. If all are, it visits the first, which gives the result of a masked row."""
    key = keys.axis
    spans = {x.axis: (x.axis, x.axis + x.count - 1) for x in (queries, keys)}
    masks = block_masks(score_mod, spans, -math.inf) if vmax(key.extent) > keys.step else []
    if not masks:
        return _KeyBlocks(past_first=key, is_last=key + keys.count + 1 - key.extent)
    unmasked = minimum(*(mask.margin[1] for mask in masks)) + 1
    # `end` is 1 more than the start of the last unmasked block, or 0 if there is none.
    first, end = (Variable(name, max=vmax(key.extent)) for name in ("first_key", "end_key"))
    note = When(unmasked, [When(1 - end, [Let(first, key)]), Let(end, key + 1)])
    return _KeyBlocks(
        past_first=key - first,
        is_last=key + 2 - end,
        visited=maximum(unmasked, 1 - end - key),
        search=(Let(first, 0), Let(end, 0), ForLoop(blocks, [note])),
    )


def tiled_attention(kernel: AttentionKernel, config: ChipConfig, capacity: int, precision: DType) -> list[Statement]:
    """Generates flash attention with tiles of up to `capacity` 32-bit words."""
    lanes, lets, score_mod = config.array, list[Statement](), kernel.score_mod
    output_index, attended = kernel.attended
    if len(kernel.scores) != 1 or not (attended.softmax and attended.values):
        raise Unfused
    ((score_index, score),) = kernel.scores.items()

    head_size, value_size, most_queries, most_keys = (
        int(round_up(max(vmax(axis.extent), 1), lanes))
        for axis in (score.depth, kernel.columns, kernel.rows, kernel.key)
    )
    block_keys = min(most_keys, 2 * capacity // max(head_size, value_size), math.isqrt(2 * capacity))
    block_keys = max(block_keys // lanes, 1) * lanes
    block_queries = max(min(most_queries, capacity // max(block_keys, head_size, value_size)) // lanes, 1) * lanes
    query_tiles = even_tiles(kernel.rows, block_queries, lanes, lets)
    key_tiles = even_tiles(score_mod.columns, block_keys, lanes, lets)
    queries, key = replace(query_tiles, step=block_queries), key_tiles.axis
    may_be_empty = vmin(key.extent) == 0
    keys = TileAxis(key, block_keys, minimum(key_tiles.count, key.extent) if may_be_empty else key_tiles.count)
    head = TileAxis(score.depth, head_size, score.depth.extent)
    features = TileAxis(kernel.columns, value_size, kernel.columns.extent)
    key_range = replace(key_tiles.range, total=maximum(key.extent, 1))  # With no keys, the results are zeros.
    blocks = _key_blocks(score_mod, queries, keys, key_range)
    is_first = 1 - blocks.past_first

    def operand(access: Access, first: TileAxis, second: TileAxis) -> tuple[Op, LoadedOperand]:
        format = FORMATS[kernel.slots[access.slot]]
        tile = SramTile(format, int(first.step * second.step) * format.size)
        in_block = access.map_offset(lambda x: substitute(x, {kernel.key: key}))
        load, pitch, transposed = operand_load(kernel, in_block, tile, first, second)
        return load, LoadedOperand(Use(tile), pitch, transposed)

    def matmul(to: SramValue, a: LoadedOperand, b: LoadedOperand, n: TileAxis, k: TileAxis, k_done: Size) -> Op:
        return KStep(Use(to.tile), int(n.step), a, b, queries.count, n.count, k.count, k_done).matmul

    load_q, q = operand(score.of_row, queries, head)
    load_k, k = operand(score.of_key, head, keys)
    load_v, v = operand(attended.values, keys, features)
    softmax = TileBody(score_mod, TileGeometry(queries, keys, block_queries * block_keys, config, True), precision)
    epilogue = TileBody(kernel, TileGeometry(queries, features, block_queries * value_size, config, True), precision)
    scores, output = (
        SramValue(x.geometry.tile(BroadcastKind.BOTH, Format.W32), BroadcastKind.BOTH) for x in (softmax, epilogue)
    )
    row_max, row_sum, inverse = (
        SramValue(softmax.geometry.tile(BroadcastKind.ROWS, Format.W32), BroadcastKind.ROWS) for _ in range(3)
    )
    reset = [softmax.vector(Lane.MOVE, row_max, constant(-math.inf)), softmax.vector(Lane.MOVE, row_sum, constant(0.0))]

    # The online softmax: the weights are relative to the running maximum, and earlier sums are rescaled when it grows.
    softmax.terms[score_index] = scores
    logits, exp = softmax.term(attended.operand), instruction_selection.select(Fn.EXP, dtypes.float32, precision)
    old_max = softmax.accumulator(row_max)
    softmax.reduce(Reduction.FMAX, logits, row_max)
    shift = op(Lane.SELECT, 0.0, row_max, op(Lane.FEQ, row_max, -math.inf))
    weights_tile = softmax.tile_of(exp(op(Lane.FSUB, logits, shift)), BroadcastKind.BOTH, v.use.tile.format)
    weights = SramValue(weights_tile, BroadcastKind.BOTH)
    rescale = softmax.materialize(exp(op(Lane.FSUB, old_max, shift)))
    softmax.back.append(softmax.vector(Lane.FMUL, row_sum, row_sum, rescale))
    softmax.reduce(Reduction.FADD, weights, row_sum)
    assert isinstance(rescale, SramValue)
    softmax_ops = in_place(softmax.back, live_out={x.tile for x in (row_max, row_sum, weights, rescale)})
    invert = [softmax.vector(Lane.RECIP, inverse, inverse if attended.safe else row_sum)]
    if attended.safe:  # A fully masked row has a sum of 0, and any other at least 1.
        invert.insert(0, softmax.vector(Lane.FMAX, inverse, row_sum, constant(1.0)))

    epilogue.terms[output_index] = op(Lane.FMUL, output, inverse)
    epilogue.store_all()
    latches, latch = latched([*kernel.axes[:-1], queries.count], "finished")
    output_pending = Variable("output_pending", max=1)
    store = When(output_pending, substituted([*epilogue.front, *epilogue.work], latches))

    front: list[Statement] = [When(is_first, [load_q]), load_k, matmul(scores, q, k, keys, head, 0), *softmax.front]
    back: list[Statement] = [
        load_v,
        When(is_first, reset),
        *softmax_ops,
        When(blocks.past_first, [epilogue.vector(Lane.FMUL, output, output, rescale)]),
        When(is_first, [store]),
        matmul(output, LoadedOperand(Use(weights_tile), block_keys, False), v, features, keys, blocks.past_first),
    ]
    if may_be_empty:
        back.append(When(1 - key.extent, [epilogue.vector(Lane.MOVE, output, constant(0))]))
    back.append(When(blocks.is_last, [*invert, *latch, Let(output_pending, 1)]))

    batches = [LoopRange(axis, None, axis.extent, 1) for axis in kernel.axes[:-2]]
    transfers = (load_q, load_k, load_v, *epilogue.front, *epilogue.back)
    pipeline = PipelinedLoop(
        [*batches, query_tiles.range, key_range],
        front,
        back,
        single_buffered={weights_tile, *(use.tile for x in transfers for use in x.uses.values())},
        preheader=blocks.search,
        guard=blocks.visited,
    )
    zeroed = [score.depth, kernel.columns, output_pending, *(x.variable for x in latch)]
    return [*lets, *(Let(x, 0) for x in zeroed), pipeline, store]
