"""Tiling plans for matmuls, and the cost model that chooses among them for any chip configuration and any shape.

One operand is *stationary*: its side of the result changes slowest, and each of its tiles meets a *group* of tiles of
the other, *streamed* operand. The model estimates the cycles of all plans at once, at a few sizes that span the dynamic
ranges, and cuts those into size buckets with a plan each.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import combinations, groupby, pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem.backends.chip.codegen.memory_costs import extra_latency, memory_cycles
from tandem.compiler.ir.symbolic import Size, Symbol, evaluate, symbols, vmax
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit
from tandem.isa.memory import MemoryModel
from tandem.sim.timing import MATRIX_LEAD, TRANSFER_LEAD, array_cycles, latency, shortest_pass

_GROUPS = (1, 2, 3, 4, 6, 8, 12)
_STRIPS = (1, 2, 4, 8, 16)
_SCALAR_CYCLES = 70
"""The sequencer spends about this many cycles on one step along K."""
_BUCKET_COST = 0.03
"""One more size bucket is worth its code if it saves this share of the time at the greatest size."""
_PACKING = 0.75
"""Banks that an epilogue's tiles share get about this full."""
_SHARED_BANKS_SLOWDOWN, _ONE_BANK_SLOWDOWN = 1.15, 1.6
"""Bank conflicts slow an epilogue by these factors if its tiles share several banks, or one."""
_JITTER = 0.04
"""This share of a unit's work shows although another unit is busier, since queues are short and in order."""


class Operand(NamedTuple):
    """What the cost model knows of the lhs or the rhs."""

    itemsize: int
    k_contiguous: bool
    """Whether the operand is contiguous along K."""
    batches: Size
    """The number of distinct matrices in the batch."""
    in_panels: bool = False


class Epilogue(NamedTuple):
    """The cost of a matmul's epilogue. Bytes are counted for each element of the result."""

    instructions: int
    """The number of vector instructions on whole tiles."""
    loaded_bytes: int
    stored_bytes: int
    live_bytes: float
    """The most that the scratchpad holds at once, beside the accumulators."""
    loaded_tiles: int
    stored_tiles: int
    temporary_tiles: int

    def banks(self, strips: Any) -> Any:
        """Returns how many banks the epilogue needs so that no unit waits for another's bank."""
        transferred = -(-self.loaded_tiles // strips) - (-self.stored_tiles // strips)
        return transferred + np.minimum(self.temporary_tiles, 2 + (strips == 1))


@dataclass(frozen=True)
class MatmulProblem:
    """The shape of a batched matmul, or of a convolution as an implicit GEMM."""

    batches: Size
    m: Size
    n: Size
    k_run: Size
    taps: int
    """K consists of this many runs of `k_run` elements: one for each tap of a convolution's filter."""
    m_unit: int
    """A tile's M is a multiple of this."""
    lhs: Operand
    rhs: Operand
    epilogue: Epilogue
    memory: MemoryModel | None = None

    @property
    def size_key(self) -> Size:
        """The kernel picks its size bucket at run time by comparing this number."""
        return self.m + self.n + self.k_run


class MatmulPlan(NamedTuple):
    """A tiling of a matmul. The cost model holds many plans in one, with arrays for fields."""

    tile_m: Any
    tile_n: Any
    tile_k: Any
    """One instruction covers at most `tile_m` × `tile_n` × `tile_k`."""
    lhs_stationary: Any
    group: Any
    """The number of accumulator tiles that share each tile of the stationary operand."""
    resident_banks: Any
    """The banks of the resident panel: all of K of the stationary operand stays in them. 0 means no panel."""
    overlapped: Any
    """Whether the accumulators are double-buffered, so that one group's epilogue overlaps the next one's matmuls."""
    strips: Any
    """The epilogue takes a tile's rows in this many parts."""
    reuses_banks: Any = 0
    """Whether the epilogue reuses the operands' banks, which leaves more for accumulators but delays the next loads."""

    @property
    def banks(self) -> Any:
        """Counts the banks of the operands and the accumulators, which the epilogue cannot use."""
        operands = np.where(self.resident_banks, self.resident_banks, 2) + 2
        return operands * (1 - self.reuses_banks) + self.group * (1 + self.overlapped)


def best_plans(problem: MatmulProblem, config: ChipConfig, most: int) -> list[tuple[int, list[MatmulPlan]]]:
    """Returns up to `most` size buckets, each as its greatest `problem.size_key` and its plans, the fastest first."""
    if not (listed := list(_plans(problem, config))):
        return [(0, [])]
    points = _sample_sizes(symbols(problem.batches, problem.size_key))
    times = _cycles(MatmulPlan(*np.array(listed).T[..., None]), problem, config, points)
    least = times.min(0)
    losses = times / least * (least / least.max()) ** 0.25  # A share of a long time counts for more.
    keys = [evaluate(problem.size_key, point) for point in points]

    def ranges(cuts: Sequence[int]) -> list[tuple[int, NDArray[Any]]]:
        return [(keys[end - 1], losses[:, start:end].sum(1)) for start, end in pairwise([0, *cuts, len(points)])]

    boundaries = [i for i in range(1, len(points)) if keys[i - 1] < keys[i] <= keys[-1] < 2**31]
    bucketings = (ranges(cuts) for count in range(most) for cuts in combinations(boundaries, count))
    best = min(bucketings, key=lambda buckets: sum(loss.min() + _BUCKET_COST for _, loss in buckets))
    return [(end, [listed[i] for i in np.argsort(loss, kind="stable")]) for end, loss in best]


def _sample_sizes(dims: Set[Symbol]) -> list[dict[Symbol, int]]:
    """Returns the sizes at which plans are compared. All dynamic dimensions grow together, by powers of two."""
    top = max((dim.max for dim in dims), default=0).bit_length()
    powers = range(top % (step := 1 + top // 14), top + 1, step)
    samples = ({dim: min(max(1 << power, dim.min), dim.max) for dim in dims} for power in powers)
    return [sample for sample, _ in groupby(samples)]


def tile_sizes(extent: int, most: int, unit: int) -> list[int]:
    """Lists candidate tile sizes: powers of two, the sizes halfway between, and those that cover the extent evenly."""
    usual = {unit * factor << shift for factor in (2, 3) for shift in range(12)} | {unit}
    covering = {-(-max(extent, 1) // (unit * count)) * unit for count in (1, 2, 3)}
    return sorted(x for x in usual | covering if x <= min(most, max(covering)))


def _plans(problem: MatmulProblem, config: ChipConfig) -> Iterator[MatmulPlan]:
    """Yields every plan that fits the scratchpad."""
    lanes, words, epilogue = config.array, config.bank_bytes // 4, problem.epilogue
    m, n, run = (vmax(size) for size in (problem.m, problem.n, problem.k_run))
    padded_k = -(-max(run * problem.taps, 1) // lanes) * lanes
    conflict_free = {strips: int(epilogue.banks(strips)) for strips in _STRIPS}

    def strips_for(tile_m: int, tile_n: int, free: int) -> set[int]:
        """Returns the fewest strips that fit `free` banks, and the fewest that are free of bank conflicts."""
        needs = ((x, epilogue.live_bytes * tile_m * tile_n / x / config.bank_bytes) for x in _STRIPS if 4 * x <= tile_m)
        fitting = [x for x, banks in needs if 0 < free >= banks / (1 if free >= conflict_free[x] else _PACKING)]
        return {*fitting[:1], *[x for x in fitting if free >= conflict_free[x]][:1]}

    heights, widths = tile_sizes(m, words // lanes, lanes), tile_sizes(n, words // lanes, lanes)
    for tile_m, tile_n in product((x for x in heights if x >= problem.m_unit), widths):
        underfilled = 8 * tile_m * tile_n <= words and (tile_m < heights[-1] or tile_n < widths[-1])
        if tile_m * tile_n > words or underfilled:
            continue
        deepest = (
            config.bank_bytes // max(tile_m * problem.lhs.itemsize, tile_n * problem.rhs.itemsize) // lanes * lanes
        )
        tile_k = min(deepest, padded_k)
        steps = -(-problem.taps // max(tile_k // max(run, 1), 1)) * -(-max(run, 1) // tile_k)
        for lhs_stationary, group, overlapped in product((1, 0), _GROUPS, (1, 0)):
            if group > max(-(-n // tile_n) if lhs_stationary else -(-m // tile_m), 1):
                continue
            for resident in (0, steps):
                operands = (resident or 2) + 2
                free = config.banks - operands - group * (1 + overlapped)
                may_reuse = 0 <= free < conflict_free[1] and not (resident or overlapped)
                for reuses in range(2 if may_reuse else 1):
                    for strips in strips_for(tile_m, tile_n, free + operands * reuses):
                        yield MatmulPlan(
                            tile_m, tile_n, tile_k, lhs_stationary, group, resident, overlapped, strips, reuses
                        )


def _cycles(
    plan: MatmulPlan, problem: MatmulProblem, config: ChipConfig, points: Sequence[Mapping[Symbol, int]]
) -> NDArray[Any]:
    """Estimates the cycles of each plan at each sample of the sizes."""
    sizes = problem.batches, problem.m, problem.n, problem.k_run, problem.lhs.batches, problem.rhs.batches
    values = [[max(evaluate(size, point), 1) for size in sizes] for point in points]
    batches, m, n, run, *distinct = np.array(values, float).T[:, None]
    lanes, epilogue, piece = config.array, problem.epilogue, config.dma_bytes
    load_latency, matrix_latency, vector_latency = (
        latency(unit, config) for unit in (Unit.LOAD, Unit.MATRIX, Unit.VECTOR)
    )
    memory = problem.memory
    load_latency += extra_latency(memory, config)

    m_tiles, n_tiles = np.ceil(m / (plan.tile_m // problem.m_unit * problem.m_unit)), np.ceil(n / plan.tile_n)
    packed, cuts = np.maximum(plan.tile_k // run, 1), np.ceil(run / plan.tile_k)
    steps = np.ceil(problem.taps / packed) * cuts
    mean_m, mean_n, mean_k = m / m_tiles, n / n_tiles, run * problem.taps / steps
    # Tiles have whole chunks of rows, or whole planes, so the last may be too short to hide the loading of weights.
    unit = problem.m_unit if problem.m_unit > 1 else lanes
    last_m = m - (m_tiles - 1) * np.ceil(mean_m / unit) * unit
    idle_steps = np.maximum(shortest_pass(config) - last_m, 0) * (m_tiles > 1)
    multiply = (MATRIX_LEAD + matrix_latency) + array_cycles(
        config,
        panels=np.ceil(n / lanes) / n_tiles,
        passes=np.where(packed > 1, np.ceil(mean_k / lanes), np.ceil(run / lanes) / cuts),
        steps=mean_m + idle_steps / m_tiles,
        outputs=mean_m,
        size=max(problem.lhs.itemsize, problem.rhs.itemsize),
        loads=1 - 1 / steps,
        store_beats=config.columns_per_lane,
    )

    def transfer(count: Any, length: Any, stride: Any, panel: Any = None) -> Any:
        """Returns the cycles for rows that lie `stride` bytes apart in memory, or in panels of `panel` bytes a row."""
        runs = (count, length, stride) if panel is None else (length / panel, count * panel, np.inf)
        return TRANSFER_LEAD + np.maximum(count * np.maximum(length / piece, 1), memory_cycles(memory, config, *runs))

    def load(operand: Operand, width: Any, extent: Any, transfers: Any) -> Any:
        count, length = (width, mean_k / transfers) if operand.k_contiguous else (mean_k, width)
        stride, panel = run if operand.k_contiguous else extent, lanes * operand.itemsize if operand.in_panels else None
        return transfers * transfer(count, length * operand.itemsize, stride * operand.itemsize, panel)

    loads = load(problem.lhs, mean_m, m, np.minimum(packed, problem.taps)), load(problem.rhs, mean_n, n, 1)
    stationary, streamed = (
        np.where(plan.lhs_stationary, loads[0], loads[1]),
        np.where(plan.lhs_stationary, loads[1], loads[0]),
    )
    tiles, streamed_tiles = batches * m_tiles * n_tiles, np.where(plan.lhs_stationary, n_tiles, m_tiles)
    groups = tiles / streamed_tiles * np.ceil(streamed_tiles / plan.group)
    panels = np.where(
        plan.resident_banks, np.where(plan.lhs_stationary, distinct[0] * m_tiles, distinct[1] * n_tiles), groups
    )
    group_size = tiles / groups

    fetched, stored = (
        transfer(mean_m, mean_n * x, n * x) * (x > 0) for x in (epilogue.loaded_bytes, epilogue.stored_bytes)
    )
    # On a shared channel the epilogue's stores hold up the operands' loads, as its own loads always do.
    epilogue_traffic = fetched + stored if memory and memory.shared else fetched
    work = epilogue.instructions * (mean_m * np.ceil(mean_n / config.lanes) + plan.strips * vector_latency)
    free = config.banks - plan.banks
    serial = (
        work * np.where(free > 1, _SHARED_BANKS_SLOWDOWN, _ONE_BANK_SLOWDOWN)
        + fetched
        + stored
        + 2 * plan.strips * load_latency
    )
    epilogue_cycles = np.where(
        free >= epilogue.banks(plan.strips), np.maximum(work + fetched / 2, stored) + plan.strips * load_latency, serial
    )

    def group(reloads: Any) -> Any:
        """Returns the cycles of one group that loads the stationary operand `reloads` times a step."""
        first = np.maximum(multiply, streamed + stationary * reloads)
        step_loads = group_size * streamed + stationary * reloads
        step = np.maximum(group_size * np.maximum(multiply, (multiply + streamed + load_latency) / 2), step_loads)
        step = np.maximum(
            step, np.maximum(group_size * _SCALAR_CYCLES, (first + multiply + load_latency) / 2 * reloads)
        )
        matmuls = steps * step + _JITTER * steps * np.minimum(group_size * multiply, step_loads)
        matmuls = np.maximum(matmuls, steps * step_loads + group_size * epilogue_traffic)
        after = group_size * epilogue_cycles + plan.reuses_banks * (stationary + streamed + load_latency)
        return np.where(plan.overlapped, np.maximum(matmuls, after) + _JITTER * after, matmuls + after)

    ramp = (
        stationary
        + streamed
        + plan.overlapped * (np.minimum(group_size * epilogue_cycles, steps * group_size * multiply) + stored)
    )
    return np.asarray(
        panels * (group(1) + stationary * (plan.resident_banks == 1)) + (groups - panels) * group(0) + ramp
    )
