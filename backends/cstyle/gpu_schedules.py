"""Default schedules for any GPU."""

from tandem.backends.cstyle.contraction import SharedTiles
from tandem.backends.cstyle.module import Candidate
from tandem.backends.cstyle.scatter import Scatter
from tandem.backends.cstyle.sweep import Sweep
from tandem.compiler.kernel import ContractionKernel, Kernel, RowKernel, ScatterKernel
from tandem.compiler.symbolic import ceil_div, excess, highest, lowest, product

_THREADS = 128
_ROW_CLASSES = ((32, 4), (128, 8), (512, 16), (1024, 32), (4096, 128), (8192, 256))
"""The longest row of each class, and the most lanes that share one. Longer rows stream through 256 lanes."""


def gpu_candidates(kernel: Kernel) -> list[Candidate]:
    if isinstance(kernel, ContractionKernel):
        return [Candidate(SharedTiles(64, 64, 16))]
    length = kernel.columns.extent
    if isinstance(kernel, ScatterKernel):
        classes = min(
            _power_of_two(highest(kernel.rows.extent) // 8), _power_of_two(highest(kernel.lookups[0].limit)), 256
        )
        return [Candidate(Scatter(min(_power_of_two(highest(length)), _THREADS), 1, classes))]
    runs = [kernel.slots[a.slot].itemsize for a in (kernel.store, *kernel.loads) if a.stride(kernel.columns) == 1]
    width = min(8 if min(runs, default=4) <= 2 else 4, _power_of_two(highest(length))) if runs else 1
    if not isinstance(kernel, RowKernel):
        lanes = min(_power_of_two(-(-highest(length) // width)), _THREADS)
        return [Candidate(Sweep(width, lanes, _THREADS // lanes, strips=1))]
    if not runs and lowest(product(axis.extent for axis in kernel.axes[:-1])) >= _THREADS:
        return [Candidate(Sweep(1, 1, _THREADS))]  # Neighbouring rows are neighbours in memory.
    candidates = []
    for rank, (longest, most_lanes) in enumerate(_ROW_CLASSES):
        strips = int(ceil_div(max(min(longest, highest(length)), 1), width))
        lanes = min(_power_of_two(strips), most_lanes)
        sweep = Sweep(width, lanes, max(_THREADS // lanes, 1), strips=-(-strips // lanes))
        if lowest(length) <= longest:
            candidates.append(Candidate(sweep, rank + excess(length - longest) * 100, exact=True))
        if highest(length) <= longest:
            return candidates
    return [*candidates, Candidate(Sweep(width, 256, 1), len(_ROW_CLASSES), exact=True)]


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
