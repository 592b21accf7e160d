"""How a product is cut into tiles, and the model that chooses: it holds for any configuration and any shape.

One operand is the *outer* one: its side of the result changes slowest, and each of its tiles meets a *group* of the
other's. The model works out the cycles of all plans at once, at a few sizes that span the dynamic ranges.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import combinations, groupby, pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem.compiler.ir.symbolic import Size, Symbol, evaluate, symbols, vmax
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit
from tandem.sim.timing import MATRIX_ACCUMULATE_CYCLES, TRANSFER_LEAD, latency

_GROUPS = (1, 2, 3, 4, 6, 8, 12)
_STRIPS = (1, 2, 4, 8, 16)
_SCALAR_CYCLES = 70
"""That the sequencer spends on one step of depth."""
_VARIANT = 0.03
"""One more plan is worth its code if it saves this share of the time at the greatest size."""
_PACKING, _SHARED_PORTS = 0.75, (1.15, 1.6)
"""For an epilogue whose tiles share banks: how full they get, and its slowdown in several banks and in one."""
_JITTER = 0.04
"""The share of a unit's work that shows although another is busier, since queues are short and in order."""


class Operand(NamedTuple):
    itemsize: int
    runs_deep: bool
    """Whether it is contiguous along the depth."""
    batches: Size
    """How many different matrices it is."""


class Epilogue(NamedTuple):
    """For each element of the result."""

    instructions: int
    """Of the vector unit, on whole tiles."""
    loaded: int
    stored: int
    alive: float
    """These three are bytes. The last is the most that the scratchpad holds at once, beside the sum."""
    tiles: tuple[int, int, int]
    """How many it loads, stores, and has between."""

    def banks(self, strips: Any) -> Any:
        """With so many, no unit waits for another's bank."""
        loaded, stored, between = self.tiles
        return -(-loaded // strips) - (-stored // strips) + np.minimum(between, 2 + (strips == 1))


@dataclass(frozen=True)
class Problem:
    batches: Size
    rows: Size
    columns: Size
    run: Size
    taps: int
    """The depth is `taps` runs."""
    height: int
    """A tile's rows are a multiple of this."""
    lhs: Operand
    rhs: Operand
    epilogue: Epilogue

    @property
    def girth(self) -> Size:
        """What the choice among a kernel's plans goes by."""
        return self.rows + self.columns + self.run


class Plan(NamedTuple):
    """The model holds many in one, with arrays for fields."""

    rows: Any
    columns: Any
    depth: Any
    """The most of each in one instruction."""
    rows_outside: Any
    group: Any
    """Tiles of sums that are worked on together."""
    kept: Any
    """Banks in which the outer operand's whole depth stays while all of the other passes; or 0."""
    overlapped: Any
    """Whether there are sums for two groups, so that one's epilogue runs beside the next one's products."""
    strips: Any
    """The epilogue takes a tile's rows in so many parts."""
    lends: Any = 0
    """Whether it has the use of the operands' banks, which leaves more for sums and delays the next group's loads."""

    @property
    def banks(self) -> Any:
        """Those of the operands and the sums that the epilogue cannot use."""
        return (np.where(self.kept, self.kept, 2) + 2) * (1 - self.lends) + self.group * (1 + self.overlapped)


def best_plans(problem: Problem, config: ChipConfig, most: int) -> list[tuple[int, list[Plan]]]:
    """Up to `most` ranges of `problem.girth`, each given by its end and with its plans, the quickest first."""
    if not (listed := list(_plans(problem, config))):
        return [(0, [])]
    points = _ladder(symbols(problem.batches, problem.girth))
    times = _cycles(Plan(*np.array(listed).T[..., None]), problem, config, points)
    least = times.min(0)
    losses = times / least * (least / least.max()) ** 0.25  # A share of a long time counts for more.
    girths = [evaluate(problem.girth, point) for point in points]

    def ranges(cuts: Sequence[int]) -> list[tuple[int, NDArray[Any]]]:
        return [(girths[end - 1], losses[:, start:end].sum(1)) for start, end in pairwise([0, *cuts, len(points)])]

    places = [i for i in range(1, len(points)) if girths[i - 1] < girths[i] <= girths[-1] < 2**31]
    ways = (ranges(cuts) for count in range(most) for cuts in combinations(places, count))
    best = min(ways, key=lambda way: sum(loss.min() + _VARIANT for _, loss in way))
    return [(end, [listed[i] for i in np.argsort(loss, kind="stable")]) for end, loss in best]


def _ladder(dims: Set[Symbol]) -> list[dict[Symbol, int]]:
    """All of them grow together, by powers of two."""
    top = max((dim.max for dim in dims), default=0).bit_length()
    powers = range(top % (step := 1 + top // 14), top + 1, step)
    rungs = ({dim: min(max(1 << power, dim.min), dim.max) for dim in dims} for power in powers)
    return [rung for rung, _ in groupby(rungs)]


def tile_sides(extent: int, most: int, unit: int) -> list[int]:
    """Powers of two and the sizes halfway between them, and what covers the extent in a few tiles."""
    usual = {unit * factor << shift for factor in (2, 3) for shift in range(12)} | {unit}
    covering = {-(-max(extent, 1) // (unit * count)) * unit for count in (1, 2, 3)}
    return sorted(x for x in usual | covering if x <= min(most, max(covering)))


def _plans(problem: Problem, config: ChipConfig) -> Iterator[Plan]:
    lanes, words, epilogue = config.array, config.bank_bytes // 4, problem.epilogue
    m, n, run = (vmax(size) for size in (problem.rows, problem.columns, problem.run))
    whole = -(-max(run * problem.taps, 1) // lanes) * lanes
    apart = {strips: int(epilogue.banks(strips)) for strips in _STRIPS}

    def strips_for(rows: int, columns: int, free: int) -> set[int]:
        """The fewest that fit so many banks, and the fewest with which no unit waits for another's."""
        needs = ((x, epilogue.alive * rows * columns / x / config.bank_bytes) for x in _STRIPS if 4 * x <= rows)
        fitting = [x for x, banks in needs if 0 < free >= banks / (1 if free >= apart[x] else _PACKING)]
        return {*fitting[:1], *[x for x in fitting if free >= apart[x]][:1]}

    heights, widths = tile_sides(m, words // lanes, lanes), tile_sides(n, words // lanes, lanes)
    for rows, columns in product((x for x in heights if x >= problem.height), widths):
        roomy = 8 * rows * columns <= words and (rows < heights[-1] or columns < widths[-1])
        if rows * columns > words or roomy:
            continue
        deepest = config.bank_bytes // max(rows * problem.lhs.itemsize, columns * problem.rhs.itemsize) // lanes * lanes
        depth = min(deepest, whole)
        steps = -(-problem.taps // max(depth // max(run, 1), 1)) * -(-max(run, 1) // depth)
        for outside, group, overlapped in product((1, 0), _GROUPS, (1, 0)):
            tiles = -(-n // columns) if outside else -(-m // rows)
            for kept in (0, steps) if group <= max(tiles, 1) else ():
                operands = (kept or 2) + 2
                free = config.banks - operands - group * (1 + overlapped)
                for lends in (0, 1) if 0 <= free < apart[1] and not (kept or overlapped) else (0,):
                    for strips in strips_for(rows, columns, free + operands * lends):
                        yield Plan(rows, columns, depth, outside, group, kept, overlapped, strips, lends)


def _cycles(plan: Plan, problem: Problem, config: ChipConfig, points: Sequence[Mapping[Symbol, int]]) -> NDArray[Any]:
    """For each plan and each sample of the sizes."""
    sizes = problem.batches, problem.rows, problem.columns, problem.run, problem.lhs.batches, problem.rhs.batches
    values = [[max(evaluate(size, point), 1) for size in sizes] for point in points]
    batches, m, n, run, *distinct = np.array(values, float).T[:, None]
    lanes, epilogue, piece = config.array, problem.epilogue, min(config.bus_bytes, config.line_bytes)
    loading, matrix, vector = (latency(unit, config) for unit in (Unit.LOAD, Unit.MATRIX, Unit.VECTOR))

    down, across = np.ceil(m / (plan.rows // problem.height * problem.height)), np.ceil(n / plan.columns)
    packed, cuts = np.maximum(plan.depth // run, 1), np.ceil(run / plan.depth)
    steps = np.ceil(problem.taps / packed) * cuts
    rows, columns, depth = m / down, n / across, run * problem.taps / steps  # Those of an average tile.
    blocks = np.ceil(n / lanes) / across * np.where(packed > 1, np.ceil(depth / lanes), np.ceil(run / lanes) / cuts)
    multiply = blocks * np.maximum(rows, max(lanes, MATRIX_ACCUMULATE_CYCLES)) + 2 * lanes + matrix

    def transfer(count: Any, length: Any) -> Any:
        return TRANSFER_LEAD + count * np.maximum(length / piece, 1)

    def load(operand: Operand, wide: Any, parts: Any) -> Any:
        count, length = (wide, depth / parts) if operand.runs_deep else (depth, wide)
        return parts * transfer(count, length * operand.itemsize)

    loads = load(problem.lhs, rows, np.minimum(packed, problem.taps)), load(problem.rhs, columns, 1)
    outer, inner = np.where(plan.rows_outside, loads[0], loads[1]), np.where(plan.rows_outside, loads[1], loads[0])
    tiles, passing = batches * down * across, np.where(plan.rows_outside, across, down)
    groups = tiles / passing * np.ceil(passing / plan.group)
    panels = np.where(plan.kept, np.where(plan.rows_outside, distinct[0] * down, distinct[1] * across), groups)
    members = tiles / groups

    fetched, stored = (transfer(rows, columns * x) * (x > 0) for x in (epilogue.loaded, epilogue.stored))
    work = epilogue.instructions * (rows * np.ceil(columns / lanes) + plan.strips * vector)
    free = config.banks - plan.banks
    serial = work * np.where(free > 1, *_SHARED_PORTS) + fetched + stored + 2 * plan.strips * loading
    finish = np.where(
        free >= epilogue.banks(plan.strips), np.maximum(work + fetched / 2, stored) + plan.strips * loading, serial
    )

    def group(outers: Any) -> Any:
        """Its cycles, if it loads the outer operand so many times a step."""
        first = np.maximum(multiply, inner + outer * outers)
        step = np.maximum(
            members * np.maximum(multiply, (multiply + inner + loading) / 2), members * inner + outer * outers
        )
        step = np.maximum(step, np.maximum(members * _SCALAR_CYCLES, (first + multiply + loading) / 2 * outers))
        products = steps * step + _JITTER * steps * np.minimum(members * multiply, members * inner + outer * outers)
        products = np.maximum(products, steps * (members * inner + outer * outers) + members * fetched)
        after = members * finish + plan.lends * (outer + inner + loading)
        return np.where(plan.overlapped, np.maximum(products, after) + _JITTER * after, products + after)

    ends = outer + inner + plan.overlapped * (np.minimum(members * finish, steps * members * multiply) + stored)
    return np.asarray(panels * (group(1) + outer * (plan.kept == 1)) + (groups - panels) * group(0) + ends)
