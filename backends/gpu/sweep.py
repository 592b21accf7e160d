"""The generator for map and row kernels: threads sweep along rows for each group of reductions, then to store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tandem.backends.gpu.expressions import literal
from tandem.backends.gpu.tile import Tile
from tandem.compiler.ir.elementwise import identity
from tandem.compiler.ir.kernel import LONGEST_CHAIN, Kernel, Reduction, ReductionKernel, operands
from tandem.compiler.ir.symbolic import Size, ceil_div, is_multiple, product

_BATCH = 8
_VECTORIZED_BLOCK, _SCALAR_BLOCK = 512, 64
"""Terms in a block of a lone thread's sum. The first is where a CPU's compiler spreads them over vector lanes."""


@dataclass(frozen=True)
class Sweep:
    width: int
    """Columns in a strip."""
    lanes: int
    """Threads that share a row."""
    rows: int
    """Rows side by side in a tile."""
    rounds: int = 1
    """Rows one after another."""
    strips: int = 0
    """Strips for each lane. A map kernel's longer rows are cut into several tiles. A row kernel's rows must fit, and
    what one sweep computes stays in registers for the next; with 0 they may be any length, and it is recomputed."""
    warp: int = 1
    """So many lanes combine their values without shared memory."""

    @property
    def threads(self) -> int:
        return self.lanes * self.rows

    @property
    def span(self) -> int:
        return self.width * self.lanes * self.strips

    def shared_bytes(self, kernel: Kernel) -> int:
        return 8 * self.threads if isinstance(kernel, ReductionKernel) and self.lanes > self.warp else 0

    def tiles(self, kernel: Kernel) -> Size:
        return ceil_div(_row_count(kernel), self.rows * self.rounds) * self._segments(kernel)

    def _segments(self, kernel: Kernel) -> Size:
        return 1 if isinstance(kernel, ReductionKernel) else ceil_div(kernel.columns.extent, self.span)

    def write(self, tile: Tile) -> None:
        kernel = tile.kernel
        rows, segments = tile.size(_row_count(kernel)), tile.size(self._segments(kernel))
        tile.line(f"const int lane = thread % {self.lanes};")
        tile.define("first", f"tile % {segments} * {self.span}" if segments != "1" else "0")
        with tile.block(f"for (int turn = 0; turn < {self.rounds}; ++turn)" if self.rounds > 1 else None):
            group = f"tile / {segments}" if segments != "1" else "tile"
            group = f"({group} * {self.rounds} + turn)" if self.rounds > 1 else group
            tile.define("wanted", f"{group} * {self.rows} + thread / {self.lanes}")
            if isinstance(kernel, ReductionKernel) and self.lanes > 1:
                # Spare threads repeat the last row, since all must reach the folds.
                tile.define("position", f"min_{tile.index}(wanted, {rows} - 1)")
                active = f"if (wanted < {rows})"
            else:
                tile.line(f"if (wanted >= {rows}) return;")
                tile.define("position", "wanted")
                active = None
            tile.unravel("position", kernel.axes[:-1])
            if isinstance(kernel, ReductionKernel):
                self._write_folds(tile, kernel)
            with tile.block(active):
                self._write_store(tile)

    def _write_folds(self, tile: Tile, kernel: ReductionKernel) -> None:
        passes = kernel.passes
        for number, group in enumerate(passes):
            folds = {i: fold for i in group if isinstance(fold := kernel.body[i], Reduction)}
            targets = [fold.operand for fold in folds.values()]
            later = [operands(kernel.body[i])[0] for group in passes[number + 1 :] for i in group]
            tile.compute_invariants(targets)
            kept = _needed_again(tile, targets, [*later, kernel.result]) if self.strips else []
            for i in kept:
                tile.line(f"{tile.type_of(i)} kept{i}[{self.strips}][{self.width}];")
            for i, fold in folds.items():
                tile.line(f"{tile.type_of(i)} v{i} = {literal(identity(fold.fn, fold.dtype))};")
            sweep = partial(tile.strip, self.width, targets, partial(_accumulate, tile, folds, kept))
            self._write_pass(tile, folds, sweep)
            for i, fold in folds.items():
                if self.lanes > 1:
                    tile.line(f"FOLD_LANES({tile.type_of(i)}, {_combine(tile, i, fold)}, v{i}, {self.lanes})")
            tile.known |= {i: f"v{i}" for i in folds} | {i: f"kept{i}[s][e]" for i in kept}

    def _write_pass(self, tile: Tile, folds: dict[int, Reduction], sweep: Callable[..., None]) -> None:
        """Sweeps the row once. A long sum is added up in blocks, each of which is flushed into a compensated total."""
        kernel, alone = tile.kernel, self.width * self.lanes == 1
        contiguous = all(access.stride(kernel.columns) in (0, 1) for access in kernel.loads)
        block = (_VECTORIZED_BLOCK if contiguous else _SCALAR_BLOCK) if alone else LONGEST_CHAIN
        terms = ceil_div(kernel.columns.extent, self.lanes)
        long = [i for i, fold in folds.items() if fold.drifts(terms, block) and (alone or not self.strips)]
        flushes = [f"FLUSH_SUM({tile.type_of(i)}, total{i}, v{i})" for i in long]
        for i in long:
            tile.line(f"{tile.type_of(i)} total{i} = 0;")
        if alone and long:
            length = tile.size(kernel.columns.extent)
            with tile.block(f"for ({tile.index} begin = 0; begin < {length}; begin += {block})"):
                tile.define("end", f"min_{tile.index}(begin + {block}, {length})")
                with tile.block(f"VECTORIZE for ({tile.index} s = begin; s < end; ++s)"):
                    tile.define("column", "s")
                    sweep()
                tile.line(" ".join(flushes))
        else:
            batched = not self.strips and (self.lanes > 1 or long)
            with self._along_row(tile, self._write_batches(tile, sweep, flushes) if batched else 0):
                sweep()
        for i in long:
            tile.line(f"v{i} += total{i};")

    def _write_batches(self, tile: Tile, sweep: Callable[..., None], flushes: Sequence[str]) -> Size:
        """Sweeps most of a long row with no test, so that a batch's loads overlap. Gives the strips that it took."""
        done = tile.kernel.columns.extent // (self.width * self.lanes * _BATCH) * _BATCH
        batches = f"UNROLL_NONE for ({tile.index} batch = 0; batch < {tile.size(done)}; batch += {_BATCH})"
        with tile.block(batches):
            with tile.block(f"UNROLL for (int s = 0; s < {_BATCH}; ++s)"):
                tile.define("column", f"((batch + s) * {self.lanes} + lane) * {self.width}")
                sweep(whole=True)
            for flush in flushes:
                tile.line(flush)
        return done

    def _write_store(self, tile: Tile) -> None:
        kernel = tile.kernel
        tile.compute_invariants([kernel.result])
        if isinstance(kernel, ReductionKernel) and not kernel.stores_columns:
            tile.line(f"if (lane == 0) *({tile.address(kernel.store)}) = {tile.known[kernel.result]};")
        else:
            with self._along_row(tile):
                tile.store_strip(self.width)

    @contextmanager
    def _along_row(self, tile: Tile, done: Size = 0) -> Iterator[None]:
        extent, step = tile.kernel.columns.extent, self.width * self.lanes
        guard: str | None = f"if (column < {tile.size(extent)})"
        if step == 1:  # A plain loop, which a CPU's compiler turns into vector code.
            left = f"{tile.size(extent)} - first"
            trips = f"min_{tile.index}({left}, {self.strips})" if self.strips else left
            opening, guard = f"VECTORIZE for ({tile.index} s = 0; s < {trips}; ++s)", None
        elif self.strips:
            opening = f"UNROLL for (int s = 0; s < {self.strips}; ++s)"
            guard = None if isinstance(extent, int) and extent > 0 and is_multiple(extent, self.span) else guard
        else:
            opening = (
                f"UNROLL_SOME for ({tile.index} s = {tile.size(done)}; s < {tile.size(ceil_div(extent, step))}; ++s)"
            )
        with tile.block(opening):
            tile.define("column", f"first + (s * {self.lanes} + lane) * {self.width}")
            with tile.block(guard):
                yield


def _row_count(kernel: Kernel) -> Size:
    return product(axis.extent for axis in kernel.axes[:-1])


def _combine(tile: Tile, i: int, fold: Reduction) -> str:
    return f"{fold.fn.name.lower()}_{tile.type_of(i)}"


def _accumulate(tile: Tile, folds: dict[int, Reduction], kept: Sequence[int], inside: str | None) -> None:
    for i in kept:
        tile.line(f"kept{i}[s][e] = {tile.known[i]};")
    for i, fold in folds.items():
        tile.line(
            f"{f'if ({inside}) ' if inside else ''}v{i} = {_combine(tile, i, fold)}(v{i}, {tile.known[fold.operand]});"
        )


def _needed_again(tile: Tile, targets: Sequence[int], later: Sequence[int]) -> list[int]:
    """The values of this sweep that later ones start from."""
    kernel = tile.kernel
    now = set(kernel.needed(targets, tile.known))
    rest = kernel.needed(later, now | tile.known.keys())
    wanted = {*later, *(x for i in rest if not isinstance(kernel.body[i], Reduction) for x in operands(kernel.body[i]))}
    return sorted(now & wanted)
