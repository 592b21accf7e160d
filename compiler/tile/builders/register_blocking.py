"""Register blocking, or unroll-and-jam: a thread computes several neighbouring results, and loads once what they share.

Neighbours of a stencil share most of their taps and all their weights, and rows share whatever is broadcast over them.
"""

from dataclasses import dataclass, replace
from itertools import product as combinations

from tandem.compiler.ir.kernel import Axis, Kernel, Reduction, ReductionKernel
from tandem.compiler.ir.symbolic import Size, ceil_div, is_multiple, minimum, product, vmax, vmin
from tandem.compiler.tile.body import Body
from tandem.compiler.tile.builder import Builder, Span, require_multiples
from tandem.compiler.tile.builders.reduction import Accumulator
from tandem.compiler.tile.ir import Less, coordinate, dimensions_of
from tandem.errors import ConfigError

_LONGEST_COLUMN = 256
"""One thread reduces a whole column, so that must be short."""
_LEAST_SAVING = 1.4
"""Blocking must divide the loads by this much."""
_MOST_BLOCK, _MOST_VALUES = 8, 1000
"""The greatest block, and the values of a kernel's body times its block."""
_FEW_LOADS, _MANY_LOADS = 4, 9
"""With few loads for each result a thread holds vectors of eight elements, not four. With many, its block is long."""
_THREADS = 128


@dataclass(frozen=True)
class RegisterBlocked:
    """The schedule of a pointwise kernel, or of short reductions, whose results are contiguous along its last axis."""

    width: int
    """Results in a vector, along that axis."""
    axis: int
    """The number of the axis that is unrolled."""
    block: int
    """Vectors along it for each thread."""
    threads: int = _THREADS

    def __post_init__(self) -> None:
        require_multiples(self, width=1, block=1, threads=1)

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def tiles(self, kernel: Kernel) -> Size:
        return ceil_div(self.blocks(kernel), self.threads)

    def blocks(self, kernel: Kernel) -> Size:
        return product(self._grid(kernel).values())

    def _grid(self, kernel: Kernel) -> dict[str, Size]:
        axes = _result_axes(kernel)
        steps = {axes[self.axis]: self.block, axes[-1]: self.width}
        return {axis.name: ceil_div(axis.extent, steps.get(axis, 1)) for axis in axes}

    def build(self, b: Builder) -> None:
        """Threads past the end, and a last block that would be short, move back and store only what is their own."""
        kernel, axes, count = b.kernel, _result_axes(b.kernel), self.blocks(b.kernel)
        unrolled, last = axes[self.axis], axes[-1]
        if unrolled == last or vmin(unrolled.extent) < self.block or not is_multiple(last.extent, self.width):
            raise ConfigError(f"the vectors and the blocks of {self} do not fit its axes")
        wanted = b.tile * self.threads + coordinate(b.layout("lane", (self.threads, 1)))
        flat = b.let("flat", wanted if is_multiple(count, self.threads) else minimum(wanted, count - 1), count)
        indices = dict(zip(axes, b.unravel(flat, self._grid(kernel)), strict=True))
        vector = (b.dimension("e", self.width, innermost=True),) if self.width > 1 else ()
        indices[last] = indices[last] * self.width + coordinate(vector)
        own = first = indices.pop(unrolled) * self.block
        if not is_multiple(unrolled.extent, self.block):
            first = b.let("first", minimum(own, unrolled.extent - self.block), unrolled.extent - self.block + 1)
        common = Body(b, {axis: Span(index) for axis, index in indices.items()}).reusing_loads()
        bodies = [common.at({unrolled: Span(first + i)}) for i in range(self.block)]
        if isinstance(kernel, ReductionKernel):
            _reduce(b, kernel, bodies)
        for body in bodies:
            body.evaluate(*(value for value, _ in kernel.stores))
        for i, body in enumerate(bodies):
            is_own = (Less(wanted, count), Less(own - first, i + 1))
            body.at({unrolled: Span(first + i, is_own)}).store(kernel.stores)


def _reduce(b: Builder, kernel: ReductionKernel, bodies: list[Body]) -> None:
    """Gives each body the results of its reductions."""
    reductions = {i: x for i, x in enumerate(kernel.body) if isinstance(x, Reduction)}
    over, length = dimensions_of(tuple(span.position for span in bodies[0].binding.values())), kernel.columns.extent
    sums = [{i: Accumulator(b, x.fn, x.dtype, over, length) for i, x in reductions.items()} for _ in bodies]
    with b.loop("tap", length) as tap:
        common = Body(b, {kernel.columns: Span(tap)}).reusing_loads()
        for body, own in zip(bodies, sums, strict=True):
            terms = common.at(body.binding).evaluate(*(x.operand for x in reductions.values()))
            for accumulator, term in zip(own.values(), terms, strict=True):
                accumulator.add(term)
    for body, own in zip(bodies, sums, strict=True):
        body.tiles |= {i: accumulator.result() for i, accumulator in own.items()}


def _result_axes(kernel: Kernel) -> tuple[Axis, ...]:
    return kernel.axes[:-1] if isinstance(kernel, ReductionKernel) else kernel.axes


def register_blocked(kernel: Kernel, least_threads: int) -> RegisterBlocked | None:
    """Returns the blocking that saves most loads and leaves enough threads, or None if none saves enough."""
    *outer, last = _result_axes(kernel)
    if not _suits(kernel, last):
        return None
    narrowest = min(kernel.slots[x.slot].itemsize for x in kernel.accesses if x.stride(last) == 1)
    is_stencil = isinstance(kernel, ReductionKernel) or len(kernel.loads) >= _MANY_LOADS
    width = 8 if narrowest <= 2 and len(kernel.loads) <= _FEW_LOADS and is_multiple(last.extent, 8) else 4
    most = _MOST_BLOCK if is_stencil else _MOST_BLOCK // 2 if width == 4 else 2
    blocks = range(2, min(most, _MOST_VALUES // len(kernel.body)) + 1)
    options = (
        RegisterBlocked(width, i, n) for (i, x), n in combinations(enumerate(outer), blocks) if n <= vmin(x.extent)
    )
    costs = {x: _loads(kernel, x) for x in options if vmax(x.blocks(kernel)) >= least_threads}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best and _LEAST_SAVING * costs[best] <= _loads(kernel, replace(best, block=1)) else None


def _suits(kernel: Kernel, last: Axis) -> bool:
    if isinstance(kernel, ReductionKernel):
        stores_columns = any(
            kernel.columns in kernel.varies[i] or x.stride(kernel.columns) != 0 for i, x in kernel.stores
        )
        if stores_columns or len(kernel.passes) > 1 or vmax(kernel.columns.extent) > _LONGEST_COLUMN:
            return False
    are_vectors = all(x.stride(last) in (0, 1) and not x.indirect for x in kernel.accesses)
    return are_vectors and kernel.store.stride(last) == 1 and is_multiple(last.extent, 4)


def _loads(kernel: Kernel, schedule: RegisterBlocked) -> float:
    """Returns the bytes of the distinct vector loads for each result, those of a last block's overlap included."""
    *_, last = axes = _result_axes(kernel)
    axis, block = axes[schedule.axis], schedule.block
    distinct = {
        (x.slot, x.offset + i * x.stride(axis))
        for x, i in combinations(kernel.loads, range(block))
        if x.stride(last) == 1
    }
    length = vmax(axis.extent)
    return sum(kernel.slots[slot].itemsize for slot, _ in distinct) * -(-length // block) / length
