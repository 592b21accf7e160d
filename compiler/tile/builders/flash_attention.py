"""Flash attention: a tile keeps some rows of queries, and the keys stream past them under an online softmax.

The algorithm is written once, in `FlashAttention`. Each subclass, in attention.py, gives it the layouts and the dots of
one kind of hardware.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.kernel import Access, AttentionKernel, Axis, Convert, Kernel, Statistics
from tandem.compiler.ir.symbolic import Size, ceil_div, product, substitute
from tandem.compiler.tile import collectives, dots, ir
from tandem.compiler.tile.block_masks import BlockMask, block_masks
from tandem.compiler.tile.body import Body, unravelled
from tandem.compiler.tile.builder import Builder, Span
from tandem.compiler.tile.dots import WARP, Matrix, Side
from tandem.compiler.tile.ir import Layout, Less, MatrixInstruction, Tile, in_registers, without

Operand: TypeAlias = tuple[Access, Axis]
"""Queries, keys or values, and the axis of their features."""
FLOAT = dtypes.float32


def _operands(kernel: Kernel) -> tuple[list[Operand], list[Operand]]:
    """Returns the operands that run along the rows, and those that run along the keys."""
    assert isinstance(kernel, AttentionKernel)
    scores, values = kernel.scores.values(), kernel.attended[1].values
    of_rows, of_keys = [(x.of_row, x.depth) for x in scores], [(x.of_key, x.depth) for x in scores]
    if values:
        of_keys.append((values, kernel.columns))
    return of_rows, of_keys


def _masked_weight(kernel: AttentionKernel) -> float:
    attended = kernel.attended[1]
    return -math.inf if attended.softmax else float(identity(attended.fn, FLOAT))


def has_block_mask(kernel: Kernel) -> bool:
    assert isinstance(kernel, AttentionKernel)
    return bool(block_masks(kernel.score_mod, {}, _masked_weight(kernel)))


def _identity(operand: Operand) -> tuple[object, ...]:
    """Returns what is equal for two operands that are one matrix, as a gradient's keys and values are."""
    access, features = operand
    return access.slot, substitute(access.offset, {features: 0}), access.stride(features), features.extent


@dataclass(frozen=True)
class FlashAttention(ABC):
    """The base of flash attention's schedules, which builds the tile program from a subclass's layouts and dots."""

    keys: int
    """Keys in one step."""
    stages: int
    """Steps that shared memory holds."""
    rows: int = field(kw_only=True)
    """Queries in a tile."""

    row_stages = 1

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def shared_bytes(self, kernel: Kernel) -> int: ...

    @abstractmethod
    def padded(self, features: Size) -> int:
        """Returns the length of a row of features in its buffer."""

    @abstractmethod
    def row_layout(self, b: Builder) -> Layout: ...

    @abstractmethod
    def column_layout(self, b: Builder, size: int) -> Layout:
        """Returns the layout of the keys of a tile of scores, or of the features of a tile of results."""

    def staged_bytes(self, kernel: Kernel, padding: int = 0) -> int:
        def row_bytes(operands: list[Operand]) -> int:
            distinct = {_identity(x): x for x in operands}.values()
            return sum((self.padded(f.extent) + padding) * kernel.slots[x.slot].itemsize for x, f in distinct)

        of_rows, of_keys = map(row_bytes, _operands(kernel))
        return self.row_stages * self.rows * of_rows + self.stages * self.keys * of_keys

    def iterations(self, kernel: Kernel) -> Size:
        return product(axis.extent for axis in kernel.axes[:-2]) * ceil_div(kernel.rows.extent, self.rows)

    def tiles(self, kernel: Kernel) -> Size:
        return self.iterations(kernel)

    def build(self, b: Builder) -> None:
        kernel = b.kernel
        assert isinstance(kernel, AttentionKernel)
        batches, down = product(axis.extent for axis in kernel.axes[:-2]), ceil_div(kernel.rows.extent, self.rows)
        with self.each_tile(b) as tile:
            batch, which = b.unravel(tile, {"batch": batches, "which": down})
            # Early and late rows alternate, so that two neighbours have the mean of the work under a causal mask.
            half = b.let("half", which // 2)
            first = b.let("m", half + (which - 2 * half) * (down - 1 - 2 * half), down) * self.rows
            _Attention(self, b, Body(b, unravelled(b, batch, kernel.axes[:-2])), first).build()

    @contextmanager
    def each_tile(self, b: Builder) -> Iterator[Size]:
        yield b.tile

    def key_layout(self, b: Builder, origin: Size, length: Size) -> tuple[Layout, Span]:
        return (layout := self.column_layout(b, self.keys)), Span.of(layout, origin, length)

    def feature_layout(self, b: Builder, length: Size) -> tuple[Layout, Span]:
        return (layout := self.column_layout(b, self.padded(length))), Span.of(layout, 0, length)

    def stage(self, b: Builder, body: Body, operand: Operand, positions: Side) -> str:
        """Copies a block of an operand to a buffer of positions by features."""
        access, features = operand
        sides = positions, Side(features, 0, self.padded(features.extent), zeroed=True)
        dtype, threads = b.kernel.slots[access.slot], min(self.threads, self.producers)
        return dots.stage(b, dots.plain(b, access), body.binding, sides, features, dtype, threads)

    @property
    def producers(self) -> int:
        return self.threads

    def scores(
        self, b: Builder, result: Tile, queries: str, keys: str, rows: Layout, columns: Layout, depth: Size
    ) -> None:
        """Sets a tile to Q Kᵀ."""
        instruction = self.dot_instruction
        layouts = rows, columns, dots.depth_layout(b, int(depth), instruction)
        lhs, rhs = Matrix(queries, k_major=True), Matrix(keys, k_major=True)
        dots.dot(b, result, lhs, rhs, layouts, instruction, accumulates=False)

    @property
    def dot_instruction(self) -> MatrixInstruction | None:
        return None

    @abstractmethod
    def accumulate_values(
        self, b: Builder, result: Tile, weights: Tile, values: str, layouts: tuple[Layout, Layout, Layout]
    ) -> None:
        """Adds P V to the accumulators. The layouts are those of the rows, the features and the keys."""

    def finish(
        self, body: Body, b: Builder, value: int, tile: Tile, layouts: tuple[Layout, Layout], spans: tuple[Span, Span]
    ) -> None:
        dots.epilogue(body, b, value, tile, spans)


class _Attention:
    """Emits one tile of flash attention."""

    def __init__(self, schedule: FlashAttention, b: Builder, body: Body, first: Size) -> None:
        assert isinstance(b.kernel, AttentionKernel)
        self.schedule, self.b, self.kernel, self.body, self.first = schedule, b, b.kernel, body, first
        self.result, self.attended = b.kernel.attended
        self.rows = schedule.row_layout(b)
        self.row_span = Span.of(self.rows, first, b.kernel.rows.extent)
        self.masked = _masked_weight(b.kernel)

    def build(self) -> None:
        schedule, b, kernel, attended = self.schedule, self.b, self.kernel, self.attended
        of_rows, of_keys = _operands(kernel)
        with b.pipeline("queries", 1, schedule.row_stages) as outer:
            queries = self._stage(of_rows, Side(kernel.rows, self.first, schedule.rows))
            outer.consume()
            features, feature_span = schedule.feature_layout(b, kernel.columns.extent)
            result = b.mutable("accumulators", 0, FLOAT, self.rows, features) if attended.values else None
            before = len(b.ops)
            with b.pipeline("step", ceil_div(kernel.key.extent, schedule.keys), schedule.stages) as inner:
                origin = inner.step * schedule.keys
                masks = self._block_masks(origin)
                inner.condition = tuple(Less(-1, self.body.size(mask.margin[1])) for mask in masks)
                buffers = self._stage(of_keys, Side(kernel.key, origin, schedule.keys, zeroed=True))
                inner.consume()
                keys, span = schedule.key_layout(b, origin, kernel.key.extent)
                lanes = without(keys, in_registers(keys))
                with b.block() as start:
                    peak = b.mutable("peak", -math.inf, FLOAT, self.rows)
                    total = b.mutable("total", 0 if attended.softmax else self.masked, FLOAT, self.rows, lanes)
                self._prefetch(origin)
                scores = {i: b.new_tile(FLOAT, self.rows, keys, name="scores") for i in kernel.scores}
                for (i, score), query, key in zip(kernel.scores.items(), queries, buffers, strict=False):
                    schedule.scores(b, scores[i], query, key, self.rows, keys, score.depth.extent)
                weights = self._weights(scores, keys, span, origin, masks)
                if attended.softmax:
                    weights = self._online_softmax(weights, keys, peak, total, result)
                elif not result:
                    part = collectives.reduce(b, attended.fn, weights, in_registers(keys))
                    b.assign(total, b.map(attended.fn, total, part))
                if attended.factor is not None:
                    body = self.body.at({kernel.rows: self.row_span, kernel.key: span, kernel.columns: Span(0)})
                    weights = b.map(Fn.MUL, weights, b.where(span.valid, body.evaluate(attended.factor)[0], 0))
                if result:
                    schedule.accumulate_values(b, result, weights, buffers[-1], (self.rows, features, keys))
            b.ops[before:before] = start
            if attended.softmax or not result:
                total = collectives.reduce(b, attended.fn, total, lanes)
            if attended.softmax and attended.safe:
                total = b.map(Fn.MAX, total, 1)
            if result:
                result = b.map(Fn.MUL, result, b.map(Fn.DIV, 1, total)) if attended.softmax else result
                for i, value in enumerate(kernel.body):
                    if isinstance(value, Statistics):
                        self._store_log_sum_exp(i, value.terms, peak, total)
                schedule.finish(self.body, b, self.result, result, (self.rows, features), (self.row_span, feature_span))
            elif attended.softmax:
                self._store_log_sum_exp(self.result, int(kernel.columns.extent), peak, total)
            else:
                dots.epilogue(self.body, b, self.result, total, (self.row_span, Span(0)))

    def _stage(self, operands: list[Operand], positions: Side) -> list[str]:
        buffers: dict[tuple[object, ...], str] = {}
        for operand in operands:
            if _identity(operand) not in buffers:
                buffers[_identity(operand)] = self.schedule.stage(self.b, self.body, operand, positions)
        return [buffers[_identity(operand)] for operand in operands]

    def _block_masks(self, origin: Size) -> list[BlockMask]:
        score_mod, schedule = self.kernel.score_mod, self.schedule
        rows, keys = (self.first, self.first + schedule.rows - 1), (origin, origin + schedule.keys - 1)
        return block_masks(score_mod, {self.kernel.rows: rows, score_mod.columns: keys}, self.masked)

    def _prefetch(self, origin: Size) -> None:
        """Prefetches what the next step reads for each key, since a warp would otherwise wait for it alone."""
        b, kernel, count = self.b, self.kernel, self.schedule.keys
        if not self.schedule.dot_instruction or count < WARP:
            return
        for access in kernel.loads:
            if access.stride(kernel.key) == 1 and access.stride(kernel.rows) == 0 and not access.indirect:
                ahead = origin + count + b.dimension("lane", WARP, 1) * (count // WARP)
                keys = Span(ahead, (Less(ahead, kernel.key.extent),))
                address, mask, valid = self.body.at({kernel.key: keys}).locate(access)
                b.ops.append(ir.Prefetch(address, (*mask, *valid), level=1))

    def _weights(self, scores: dict[int, Tile], keys: Layout, span: Span, origin: Size, masks: list[BlockMask]) -> Tile:
        """Applies the score function. A block that no mask touches takes a path that tests none."""
        b, kernel, attended = self.b, self.kernel, self.attended
        last = kernel.body[attended.operand]
        rounded = isinstance(last, Convert) and attended.values and not attended.softmax  # The dot rounds it anyway.
        target = last.operand if rounded and isinstance(last, Convert) else attended.operand
        weights = b.mutable("weights", 0, FLOAT, self.rows, keys)

        def evaluate(span: Span, settled: list[BlockMask]) -> None:
            body = self.body.at({kernel.rows: self.row_span, kernel.key: span, kernel.columns: Span(0)})
            body.tiles |= scores | {mask.value: b.constant(mask.passes, dtypes.bool_) for mask in settled}
            b.assign(weights, b.where(span.valid, b.cast(body.evaluate(target)[0], FLOAT), self.masked))

        whole = [Less(origin + self.schedule.keys - 1, kernel.key.extent)] if span.valid else []
        with b.block() as unmasked:
            evaluate(Span(span.position), masks)
        with b.block() as masked:
            evaluate(span, [])
        untouched = (*(Less(-1, self.body.size(mask.margin[0])) for mask in masks), *whole)
        b.ops.append(ir.When(untouched, tuple(unmasked), tuple(masked)))
        return weights

    def _online_softmax(self, logits: Tile, keys: Layout, peak: Tile, total: Tile, result: Tile | None) -> Tile:
        """Returns the weights under the running maximum, and rescales what earlier steps have accumulated."""
        b = self.b
        highest = b.map(Fn.MAX, peak, collectives.reduce(b, Fn.MAX, logits, keys))
        shift = self._shift(highest)
        factor = b.map(Fn.EXP, b.map(Fn.SUB, peak, shift))
        b.assign(peak, highest)
        weights = b.map(Fn.EXP, b.map(Fn.SUB, logits, shift))
        part = weights
        for step in (in_registers(keys)[1:], in_registers(keys)[:1]):  # Two short chains of additions for one long one.
            part = collectives.reduce(b, Fn.ADD, part, step)
        b.assign(total, b.map(Fn.ADD, b.map(Fn.MUL, total, factor), part))
        if result:
            b.assign(result, b.map(Fn.MUL, result, factor))
        return weights

    def _shift(self, peak: Tile) -> Tile:
        return self.b.map(Fn.SELECT, self.b.map(Fn.EQ, peak, -math.inf), 0, peak)

    def _store_log_sum_exp(self, value: int, count: int, peak: Tile, total: Tile) -> None:
        """Stores it as one number, or as its two terms."""
        terms = [self._shift(peak), self.b.map(Fn.LOG, total)]
        for column, term in enumerate(terms if count == 2 else [self.b.map(Fn.ADD, *terms)]):
            dots.epilogue(self.body, self.b, value, term, (self.row_span, Span(column)))
