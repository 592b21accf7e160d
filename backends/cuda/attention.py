"""The generator for attention kernels, on Hopper's warpgroups."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tandem.backends.cuda import warpgroups
from tandem.backends.cuda.warpgroups import BOX_BYTES, SPARE_BYTES, THREADS, Boxed, boxed, product_function
from tandem.backends.gpu.expressions import converted, literal
from tandem.backends.gpu.tile import Tile, require_multiples, unrolled
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import identity
from tandem.compiler.ir.kernel import Access, AttentionKernel, Axis, Convert, Kernel, new_axis
from tandem.compiler.ir.symbolic import Size, ceil_div, is_multiple, minimum, product, round_up
from tandem.compiler.tile.block_masks import Gate, gates
from tandem.errors import ConfigError

ROWS, HEAD_WIDTH = 128, 256


@dataclass(frozen=True)
class Streamed:
    """A block keeps 128 rows, and the keys stream past them. Like `Warpgroups`, it takes tile after tile.

    Each warpgroup has half of the rows, and works out its weights while the other multiplies.
    """

    keys: int
    """In a step."""
    stages: int
    """Steps that shared memory holds."""
    row_stages: int = 1
    """And tiles of rows."""
    blocks: int = 132

    threads, resident = THREADS, 1

    def __post_init__(self) -> None:
        require_multiples(self, keys=64, stages=1, row_stages=1, blocks=1)
        if self.row_stages > 4:
            raise ConfigError(f"{self} has room for the barriers of at most 4 row stages")

    def shared_bytes(self, kernel: Kernel) -> int:
        rows, keys = _rings(kernel, self.keys)
        return self.row_stages * rows.nbytes + self.stages * keys.nbytes + SPARE_BYTES

    def tiles(self, kernel: Kernel) -> Size:
        return minimum(_turns(kernel), self.blocks)

    def write(self, tile: Tile) -> None:
        _Writer(self, tile).write()


def attention_schedule(kernel: AttentionKernel, processors: int, shared_limit: int) -> Streamed:
    """The most keys whose scores fit the registers beside the sums, and the most stages that then fit."""
    registers = round_up(int(kernel.columns.extent), 64) // 2 * bool(kernel.attended[1].values)
    most = 64 if registers + 64 * len(kernel.scores) > 160 else 128
    return next(x for x in streamed_schedules(processors) if x.keys <= most and x.shared_bytes(kernel) <= shared_limit)


def streamed_schedules(processors: int) -> list[Streamed]:
    depths = ((4, 2), (3, 2), (2, 2), (3, 1), (2, 1))
    return [*(Streamed(keys, *x, processors) for keys in (128, 64) for x in depths), Streamed(64, 1, 1, processors)]


class _Ring:
    """The matrices that one stage holds, each once."""

    def __init__(self, kernel: Kernel, axis: Axis, count: int) -> None:
        self._kernel, self._axis, self.count, self.nbytes = kernel, axis, count, 0
        self.starts: dict[Boxed, int] = {}

    def start(self, access: Access, features: Axis) -> int:
        found = boxed(access, self._kernel.slots[access.slot], features, self._axis, self._kernel.axes[:-2])
        assert found and found.inner == features
        if (found := replace(found, inner=self._axis)) not in self.starts:
            self.starts[found] = self.nbytes
            self.nbytes += self.count * BOX_BYTES * int(ceil_div(features.extent, 64))
        return self.starts[found]


def _rings(kernel: Kernel, count: int) -> tuple[_Ring, _Ring]:
    assert isinstance(kernel, AttentionKernel)
    rows, keys = _Ring(kernel, kernel.rows, ROWS), _Ring(kernel, kernel.key, count)
    for score in kernel.scores.values():
        rows.start(score.of_row, score.depth), keys.start(score.of_key, score.depth)
    if values := kernel.attended[1].values:
        keys.start(values, kernel.columns)
    return rows, keys


def _turns(kernel: Kernel) -> Size:
    return product(axis.extent for axis in kernel.axes[:-2]) * ceil_div(kernel.rows.extent, ROWS)


class _Writer:
    def __init__(self, schedule: Streamed, tile: Tile) -> None:
        kernel = tile.kernel
        assert isinstance(kernel, AttentionKernel)
        self.schedule, self.tile, self.kernel = schedule, tile, kernel
        self.rows, self.keys = _rings(kernel, schedule.keys)
        self.result, self.attended = kernel.attended
        self.weighing, self.width = kernel.weighing, int(round_up(kernel.columns.extent, 64))
        self.nothing = -math.inf if self.attended.softmax else float(identity(self.attended.fn, dtypes.float32))
        row0, key0 = new_axis("row0", kernel.rows.extent), new_axis("key0", kernel.key.extent)
        tile.names |= {row0: "row0", key0: "key0"}
        block = {kernel.rows: (row0, row0 + ROWS - 1), self.weighing.columns: (key0, key0 + schedule.keys - 1)}
        self.gates: list[Gate] = gates(self.weighing, block, self.nothing)

    def write(self) -> None:
        tile, schedule = self.tile, self.schedule
        first, end = schedule.row_stages * self.rows.nbytes, schedule.shared_bytes(self.kernel) - SPARE_BYTES
        tile.line("const u32 boxes = boxes_in(shared);")
        tile.line(f"Stages<{schedule.row_stages}, {self.rows.nbytes}> rows(boxes, boxes + {end}, 2, thread);")
        tile.line(
            f"Stages<{schedule.stages}, {self.keys.nbytes}> keys(boxes + {first}, boxes + {end + 64}, 2, thread);"
        )
        warpgroups.write_roles(tile, 1, self._write_fetcher, self._write_multiplier)

    @contextmanager
    def _each_turn(self) -> Iterator[None]:
        """Under a mask a block takes an early tile and then a late one, which together have the mean of the work."""
        tile, kernel = self.tile, self.kernel
        down, turns = tile.size(ceil_div(kernel.rows.extent, ROWS)), tile.size(_turns(kernel))
        tile.line(f"const int paired = {f'{turns} > gridDim.x' if self.gates else 0};")
        following = "paired ? (turn % 2 ? 2 * gridDim.x - 1 : 1) : gridDim.x"
        with tile.block(f"UNROLL_NONE for ({tile.index} turn = tile << paired; turn < {turns}; turn += {following})"):
            tile.unravel(f"turn / {down}", kernel.axes[:-2])
            tile.define("within", f"turn % {down}")
            tile.define("row0", f"(within % 2 ? {down} - 1 - within / 2 : within / 2) * {ROWS}")
            yield
            tile.line("rows.next();")

    @contextmanager
    def _each_step(self) -> Iterator[None]:
        tile, length = self.tile, self.tile.size(self.kernel.key.extent)
        with tile.block(f"UNROLL_NONE for ({tile.index} key0 = 0; key0 < {length}; key0 += {self.schedule.keys})"):
            for gate in self.gates:
                tile.line(f"if ({tile.size(gate.margin[1])} < 0) continue;")
            yield
            tile.line("keys.next();")

    def _write_fetcher(self) -> None:
        def fetch(name: str, ring: _Ring, first: str) -> None:
            self.tile.line(f"{name}.fill();")
            for source, start in ring.starts.items():
                (tensor, batch), shape = source.arguments(self.tile), f"{ring.count}, {source.map.extents[0]}"
                self.tile.line(
                    f"fetch_features<{shape}>({name}.buffer() + {start}, {tensor}, {name}.full(), {first}, {batch});"
                )

        with self._each_turn():
            fetch("rows", self.rows, "row0")
            with self._each_step():
                fetch("keys", self.keys, "key0")

    def _write_multiplier(self) -> None:
        tile, attended = self.tile, self.attended
        with self._each_turn():
            tile.define("upper", "row0 + group * 64 + thread % 128 / 32 * 16 + thread % 32 / 4")
            tile.line("const u32 own = rows.take() + group * BOX;")
            if attended.values:
                tile.line(f"float sums[{self.width // 2}] = {{}};")
            if attended.softmax:
                tile.line("Softmax softmax[2];")
            elif not attended.values:
                tile.line(f"float totals[2] = {{{self._nothing}, {self._nothing}}};")
            with self._each_step():
                self._write_scores()
                self._write_weights()
                self._write_use()
            tile.line("rows.release(rows.empty(), thread);")
            self._write_epilogue()

    def _write_scores(self) -> None:
        tile, count = self.tile, self.schedule.keys
        tile.line("const u32 theirs = keys.take();")
        for i in self.kernel.scores:
            tile.line(f"float scores{i}[{count // 2}];")
        tile.line("open_products();")
        for i, score in self.kernel.scores.items():
            types = [self.kernel.slots[access.slot] for access in (score.of_row, score.of_key)]
            lhs = f"own + {self.rows.start(score.of_row, score.depth)} + k / 4 * {ROWS * BOX_BYTES}"
            rhs = f"theirs + {self.keys.start(score.of_key, score.depth)} + k / 4 * {count * BOX_BYTES}"
            multiply = product_function(tile, count, types, [False, False])
            tile.line(unrolled("k", int(ceil_div(score.depth.extent, 16))))
            tile.line(f"  {multiply}(scores{i}, quarter<true>({lhs}, k % 4), quarter<true>({rhs}, k % 4), k > 0);")
        tile.line("close_products();")
        self._write_prefetches()
        tile.line("await_products<0>();")
        for i in self.kernel.scores:
            tile.line(f"pin(scores{i});")
        if not self.attended.values:
            tile.line("keys.release(keys.empty(), thread);")

    def _write_prefetches(self) -> None:
        """What is read for each key is asked for a step ahead, since a warpgroup would wait for it alone."""
        kernel, tile, count = self.kernel, self.tile, self.schedule.keys
        for access in kernel.loads:
            if access.stride(kernel.key) == 1 and access.stride(kernel.rows) == 0 and not access.lookup:
                ahead = f"key0 + {count} + thread % 32 * {count // 32}"
                ahead = f"min_{tile.index}({ahead}, {tile.size(kernel.key.extent - 1)})"
                tile.line(f"prefetch_near({tile.address(access, {kernel.key: ahead})});")

    def _write_weights(self) -> None:
        tile, count, length = self.tile, self.schedule.keys, self.kernel.key.extent
        tests = [f"{tile.size(gate.margin[0])} >= 0" for gate in self.gates]
        tests += [] if is_multiple(length, count) else [f"key0 + {count} <= {tile.size(length)}"]
        tile.line(f"float weights[{count // 2}];")
        with tile.block(f"if ({' && '.join(tests)})" if tests else ""):
            self._write_strips({gate.value: str(int(gate.passes)) for gate in self.gates}, whole=True)
        if tests:
            with tile.block("else"):
                self._write_strips({}, whole=is_multiple(length, count))

    def _write_strips(self, settled: dict[int, str], *, whole: bool) -> None:
        weighing, tile = self.weighing, self.tile.nested(self.weighing)
        last, rows = weighing.body[-1], weighing.rows.extent
        rounded = isinstance(last, Convert) and bool(self.attended.values) and not self.attended.softmax
        weight = last.operand if rounded and isinstance(last, Convert) else weighing.result

        def keep(inside: str | None) -> None:
            value = converted(tile.known[weight], weighing.body[weight].dtype, dtypes.float32)
            tile.line(f"weights[4 * g + 2 * h + e] = {f'{inside} ? {value} : {self._nothing}' if inside else value};")

        with tile.block(f"{unrolled('g', self.schedule.keys // 8)} {unrolled('h', 2)}"):
            row = "upper + 8 * h"
            tile.define("row", row if is_multiple(rows, ROWS) else f"min_{tile.index}({row}, {tile.size(rows - 1)})")
            tile.define("column", "key0 + 8 * g + thread % 4 * 2")
            tile.known |= settled | {i: f"scores{i}[4 * g + 2 * h + e]" for i in self.kernel.scores}
            live = "" if whole else f"column < {tile.size(weighing.columns.extent)}"
            tile.strip(2, [weight], keep, whole=whole, live=live)

    def _write_use(self) -> None:
        tile, attended, count = self.tile, self.attended, self.schedule.keys
        if attended.softmax:
            factor = "softmax[h].weigh(weights, h)"
            tile.line(f"{unrolled('h', 2)} {f'scale_row(sums, h, {factor})' if attended.values else factor};")
        elif not attended.values:
            tile.line(
                f"{unrolled('h', 2)} EACH_OF_ROW({count // 2}, h) totals[h] = {self._combine}(totals[h], weights[i]);"
            )
        if attended.values:
            dtype, start = (
                self.kernel.slots[attended.values.slot],
                self.keys.start(attended.values, self.kernel.columns),
            )
            multiply = product_function(tile, self.width, [dtype, dtype], [None, True])
            rhs = f"quarter<false>(theirs + {start}, k, {count * BOX_BYTES})"
            tile.line(f"u32 packed[{count // 16}][4];")
            tile.line(f"pack_weights<{str(dtype == dtypes.bfloat16).lower()}>(packed, weights);")
            tile.line("pin(sums);")
            tile.line("open_products();")
            tile.line(f"{unrolled('k', count // 16)} {multiply}(sums, packed[k], {rhs}, true);")
            tile.line("close_products();")
            tile.line("await_products<0>();")
            tile.line("pin(sums);")
            tile.line("keys.release(keys.empty(), thread);")

    def _write_epilogue(self) -> None:
        tile, kernel, attended = self.tile, self.kernel, self.attended
        if attended.values:
            if attended.softmax:
                tile.line(f"{unrolled('h', 2)} scale_row(sums, h, 1 / softmax[h].divisor());")
            warpgroups.write_stores(tile, self.result, "sums", "upper", "0", (ROWS, self.width))
            return
        logarithm, folded = "softmax[s].shift() + log(softmax[s].divisor())", f"across_row({self._combine}, totals[s])"
        if kernel.columns.extent == 2:
            logarithm = "softmax[s].statistic(thread % 4)"
        tile.line("float finished[2];")
        tile.line(f"{unrolled('s', 2)} finished[s] = {logarithm if attended.softmax else folded};")
        tile.known[self.result] = "finished[s]"
        tile.store_strips(2, 1, {kernel.rows: "upper + 8 * s", kernel.columns: "thread % 4"}, (ROWS, 4))

    @property
    def _nothing(self) -> str:
        return literal(np.array(self.nothing, np.float32))

    @property
    def _combine(self) -> str:
        return f"{self.attended.fn.name.lower()}_float"
