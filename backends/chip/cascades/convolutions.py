"""Splits a convolution or a pooling into `conv` instructions whose operands each fit a bank."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tandem.backends.chip.cascades.tiles import ChannelRun, MapTile, Task, Tile, TiledMap, even_parts, runs_of
from tandem.backends.chip.cascades.weights import ConstantPool, header, in_chunks, weight_rows
from tandem.backends.chip.codegen.ir import Op, Use
from tandem.compiler.ir.cascade import Span, Taps, WindowKind, WindowLayer
from tandem.compiler.ir.symbolic import ceil_div
from tandem.isa.arithmetic import INTEGERS, has_header
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import HEADER_LINES, WINDOW, Filter, Format, Opcode, Sticky, Unit, pack_words
from tandem.sim.timing import chunks, convolution_cycles, fill_steps, latency

_FILTERS = {WindowKind.SUM: Filter.SUM, WindowKind.MAX: Filter.MAX}


class _Part(NamedTuple):
    """What one instruction adds to the sums: some rows of taps, over some input channels."""

    run: ChannelRun
    inputs: range
    taps: range


def filter_of(layer: WindowLayer) -> Filter:
    if layer.weights is None:
        return _FILTERS[layer.kind]
    return Filter.DEPTHWISE if layer.is_depthwise else Filter.DENSE


def convolution_tasks(
    number: int, layers: Sequence[WindowLayer], maps: Sequence[TiledMap], config: ChipConfig
) -> Callable[[MapTile], Iterator[Task]]:
    """Returns the function that makes the tasks for a tile of the one feature map that some layers write."""
    output, pool = maps[layers[0].output].map, ConstantPool(config.bank_bytes, config.line_bytes)
    if output.pixels < config.array:  # The weights' transfer takes the time, and the array starts sooner on less.
        pool.capacity //= 4
    phases = [_Phase(number, *x, maps, pool, config) for layer in layers for x in _space_to_batch(layer, output.width)]
    return lambda tile: (task for phase in phases for task in phase.tasks(tile))


def _space_to_batch(layer: WindowLayer, width: int) -> Iterator[tuple[WindowLayer, Span]]:
    """Splits a dilated depthwise layer into ones that slide over every so many columns of the image, given too."""
    (down, across), columns = layer.window, layer.spans[1].of(width)
    slides = filter_of(layer) in (Filter.DEPTHWISE, Filter.SUM) and not any(x.upsampling[1] for x in layer.image)
    if not slides or across.stride > 1 or across.dilation == 1 or len(columns) < 2 * across.dilation:
        yield layer, Span()
        return
    for phase in range(step := across.dilation):
        skipped, first = divmod(phase - across.padding, step)
        spans = layer.spans[0], Span(columns[phase], columns.stop, step * columns.step)
        yield replace(layer, window=(down, Taps(across.width, padding=-skipped)), spans=spans), Span(first, step=step)


class _Phase:
    """Makes the tasks of one layer. An instruction reads its rows from at most two stripes."""

    def __init__(
        self,
        number: int,
        layer: WindowLayer,
        image_columns: Span,
        maps: Sequence[TiledMap],
        pool: ConstantPool,
        config: ChipConfig,
    ) -> None:
        self.number, self.layer, self.maps, self.pool, self.config = number, layer, maps, pool, config
        self.function, self.chunk, self.image = filter_of(layer), config.array, maps[layer.image[0].map]
        (self.down, self.across), self.image_columns, output = layer.window, image_columns, maps[layer.output].map
        self.rows, self.columns = layer.spans[0].of(output.height), layer.spans[1].of(output.width)
        self.width, self.lines = len(self.columns), config.bank_bytes // config.line_bytes
        self.sums_cycles = 2 * (config.columns_per_lane - 1)
        """The array waits this long for each line of sums that one instruction leaves to the next."""
        pool.capacity = max(pool.capacity, self._bytes(1, self.chunk, 1))

    def tasks(self, tile: MapTile) -> Iterator[Task]:
        rows = range(bisect_left(self.rows, tile.rows.start), bisect_left(self.rows, tile.rows.stop))
        if not rows or not self.width:
            return
        for outputs, runs in self._channel_groups(tile.channels):
            for segment, taps in self._segments(rows, runs, chunks(len(outputs), self.config)):
                yield from self._accumulations(tile, segment, outputs, runs, taps)

    def _channel_groups(self, channels: range) -> Iterator[tuple[range, list[ChannelRun]]]:
        """Yields output channels that have the same inputs, or one input each, with those inputs."""
        layer = self.layer
        if self.function is not Filter.DENSE:
            yield from ((run.channels, [run]) for run in runs_of(layer.image, channels, self.maps))
            return
        starts = channels[:: self.chunk]
        for inputs, group in groupby(starts, lambda first: self._inputs(range(first, channels.stop)[: self.chunk])):
            firsts = list(group)
            runs = [self._from_chunk(run) for x in inputs for run in runs_of(layer.image, x, self.maps)]
            yield range(firsts[0], min(firsts[-1] + self.chunk, channels.stop)), runs

    def _inputs(self, outputs: range) -> list[range]:
        """Returns the input channels that some outputs depend on."""
        assert self.layer.weights
        array = self.layer.weights.array
        if self.layer.kind is WindowKind.CONV:
            depth, width = array.shape[2], array.shape[3] // self.layer.groups
            return [range(outputs[0] // width * depth, (outputs[-1] // width + 1) * depth)]
        used = np.unique(array[outputs.start : outputs.stop])
        used = used[used >= 0] if used[-1] >= 0 else np.zeros(1, int)
        return [range(x[0], x[-1] + 1) for x in np.split(used, np.flatnonzero(np.diff(used) >= self.chunk) + 1)]

    def _from_chunk(self, run: ChannelRun) -> ChannelRun:
        """Extends a run back to the start of a chunk. The outputs depend on none of the channels that it gains."""
        extra = run.first % self.chunk
        return run._replace(channels=range(run.channels.start - extra, run.channels.stop), first=run.first - extra)

    def _stripes(self, rows: range, taps: range, run: ChannelRun) -> range:
        """Returns the stripes that some rows of taps read for some rows of the result. There is at least one."""
        down, source = self.down, run.source
        ends = (rows[i] * down.stride + taps[i] * down.dilation - down.padding >> run.upsampling[0] for i in (0, -1))
        first, last = (min(max(row, 0), source.map.height - 1) // source.height for row in ends)
        return range(first, last + 1)

    def _segments(self, rows: range, runs: Sequence[ChannelRun], panels: int) -> list[tuple[range, list[range]]]:
        """Splits rows into segments, and if need be their taps, so that no instruction reads three stripes.

        An instruction costs the time to fill the array, and a split of the taps that to store and load `panels` chunks
        of sums for each pixel.
        """

        def tap_ranges(segment: range) -> list[range] | None:
            def fits(taps: range) -> bool:
                return all(len(self._stripes(segment, taps, run)) <= 2 for run in distinct)

            found: list[range] = []
            for tap in range(self.down.width):
                if found and fits(longer := range(found[-1].start, tap + 1)):
                    found[-1] = longer
                else:
                    found.append(range(tap, tap + 1))
            return found if all(map(fits, found)) else None

        distinct = list({(run.source, run.upsampling): run for run in runs}.values())
        best: list[tuple[range, list[range]]] = []
        least, count = 0, ceil_div(len(rows), self.lines // self.width)
        fill, row_of_sums = fill_steps(self.config), panels * self.width * self.sums_cycles
        while count <= len(rows) and not (best and count * fill >= least):
            segments = even_parts(rows, ceil_div(len(rows), count))
            splits = [(x, taps) for x in segments if (taps := tap_ranges(x))]
            cycles = sum(len(taps) * fill + (len(taps) - 1) * len(x) * row_of_sums for x, taps in splits)
            if len(splits) == len(segments) and (not best or cycles < least):
                best, least = splits, cycles
            count += 1
        return best

    def _bytes(self, taps: int, depth: int, count: int) -> int:
        """Returns the size of the header and the weights, for so many rows of taps, inputs and chunks of outputs."""
        terms = {Filter.DENSE: depth, Filter.DEPTHWISE: 1}.get(self.function, 0) * taps * self.across.width
        return count * (HEADER_LINES * self.config.line_bytes + terms * self.chunk * self.image.format.size)

    def _accumulations(
        self, tile: MapTile, rows: range, outputs: range, runs: Sequence[ChannelRun], tap_ranges: Sequence[range]
    ) -> Iterator[Task]:
        """Takes as many outputs at a time as the weights' tile holds, or as the sums' does if they must be kept."""
        capacity, tallest = self.pool.capacity, max(map(len, tap_ranges))
        resident = 4 * len(runs) <= self.config.banks
        count = whole_runs = capacity // self._bytes(tallest, max(len(run.channels) for run in runs), 1)
        if len(runs) * len(tap_ranges) > 1 or not count:
            count = min(self.lines // (len(rows) * self.width), capacity // self._bytes(tallest, self.chunk, 1))
            if self.sums_cycles and resident and whole_runs:  # Fewer outputs at a time cut K into fewer parts.
                count = min(count, whole_runs)
        groups = []
        for channels in even_parts(outputs, max(count, 1) * self.chunk, self.chunk):
            count, sums = chunks(len(channels), self.config), Tile(Format.W32, self.config.bank_bytes)
            parts = [part for run in runs for taps in tap_ranges for part in self._parts(run, taps, channels, count)]
            task = partial(self._task, tile, rows, channels, sums=sums)
            groups.append([(x, task(x, continues=i > 0, is_partial=i + 1 < len(parts))) for i, x in enumerate(parts)])
        # Inputs that cannot all stay in the scratchpad serve several banks of sums each time that they are read.
        together = 1 if resident else max(self.config.banks // 4 - 1, 1)
        for some in even_parts(range(len(groups)), together):
            steps = (step for i in some for step in groups[i])
            yield from (task for _, task in sorted(steps, key=lambda step: runs.index(step[0].run)))

    def _parts(self, run: ChannelRun, taps: range, outputs: range, count: int) -> Iterator[_Part]:
        """Splits a run's channels, and then its taps, until their weights fit a tile."""
        room = self.pool.capacity - self._bytes(0, 0, count)

        def most(taps: int, depth: int) -> int:
            return room // max(self._bytes(taps, depth, count) - self._bytes(0, 0, count), 1)

        if self.function is not Filter.DENSE:
            yield from (_Part(run, outputs, x) for x in even_parts(taps, most(1, 1)))
            return
        depth = most(len(taps), 1)
        for inputs in [run.channels] if len(run.channels) <= depth else even_parts(run.channels, depth, self.chunk):
            yield from (_Part(run, inputs, x) for x in even_parts(taps, most(1, len(inputs))))

    def _task(
        self, tile: MapTile, rows: range, outputs: range, part: _Part, sums: Tile, *, continues: bool, is_partial: bool
    ) -> Task:
        (run, inputs, taps), config, across = part, self.config, self.across
        stripes = self._stripes(rows, taps, run)
        a, rest = (run.source.stripes[stripes[i]][run.block] for i in (0, -1))
        count = chunks(len(outputs), config)
        headed = has_header(a.format, continues=continues, partial=is_partial)
        size = self._bytes(len(taps), len(inputs), count) - (0 if headed else self._bytes(0, 0, count))
        key = (self, inputs, taps, outputs, headed) if size else ()
        weights = self.pool.block(key, size or 1, partial(self._packed, part, outputs, headed))
        cycles = convolution_cycles(
            self.function,
            config,
            rows=len(rows),
            width=self.width,
            columns=len(outputs),
            depth=len(inputs),
            taps=(len(taps), across.width),
            stride=across.stride,
            dilation=across.dilation,
            format=a.format,
            continues=continues,
            output_size=None if is_partial else tile.format.size,
        )

        def ops() -> list[Op]:
            layer, down, (up_rows, up_columns) = self.layer, self.down, run.upsampling
            columns = self.image_columns.of(a.width)
            fields = {
                "function": self.function,
                "to": Use(tile, offset=tile.offset(self.rows[rows.start], self.columns.start, outputs.start)),
                "a": Use(
                    a,
                    offset=a.offset(
                        a.rows.start, columns.start if columns else 0, run.first + inputs.start - run.channels.start
                    ),
                ),
                "b": weights,
                "sums": Use(sums),
                "rest": Use(rest),
                "rows": len(rows),
                "columns": len(outputs),
                "depth": len(inputs) if self.function is Filter.DENSE else 1,
                "continues": continues,
                "partial": is_partial,
            }
            top = rows.start * down.stride + taps.start * down.dilation - down.padding
            sticky = {
                Sticky.WIDTH: self.width,
                Sticky.TO_PITCH: tile.pitch * self.columns.step,
                Sticky.TO_ROW: tile.pitch * tile.width * self.rows.step,
                Sticky.A_PITCH: a.pitch * columns.step,
                Sticky.A_ROW: a.pitch * a.width,
                Sticky.IMAGE_ROWS: rest.rows.stop - a.rows.start << up_rows,
                Sticky.IMAGE_COLUMNS: len(columns) << up_columns,
                Sticky.TOP: top - (a.rows.start << up_rows),
                Sticky.LEFT: -across.padding,
                Sticky.SPLIT_ROW: run.source.height,
                Sticky.WINDOW_Y: _window(down, len(taps), up_rows),
                Sticky.WINDOW_X: _window(across, across.width, up_columns),
            }
            if a.format in INTEGERS:
                sticky |= {Sticky.A_ZERO: layer.image_zero, Sticky.B_ZERO: layer.weight_zero}
            return [Op(Opcode.CONV, fields, sticky)]

        assert isinstance(weights.tile, Tile)
        cycles += latency(Unit.MATRIX, config)
        return Task(self.number, Unit.MATRIX, cycles, (weights.tile, a, rest), (tile, sums), ops)

    def _packed(self, part: _Part, outputs: range, headed: bool) -> bytes:
        layer, data = self.layer, b""
        if headed:
            data += in_chunks(header(layer, outputs, integers=self.image.format in INTEGERS), self.chunk)
        if layer.weights:
            inputs = part.inputs if self.function is Filter.DENSE else None
            rows = weight_rows(layer, part.taps, inputs, outputs, self.image.map.dtype)
            data += in_chunks(rows, self.chunk)
        return data


def _window(taps: Taps, width: int, upsampling: int) -> int:
    return int(
        pack_words(WINDOW, last_tap=width - 1, skip=taps.stride - 1, gap=taps.dilation - 1, upsampling=upsampling)
    )
