"""All that the compiler knows of a device: what it can do, and its cost model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import SKINNY, Kernel
from tandem.compiler.ir.primitives import Known
from tandem.compiler.ir.symbolic import Size, evaluate, sample_points, symbols, vmax
from tandem.errors import CompileError

_ROUND_TRIP_BYTES = 8
_MARGIN = 0.9
"""The model is rough, so a change must promise this share of the time or less."""


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """A roofline with a cost for each launch. Fusion, duplication, legalisation, ordering and split-K all ask it.

    By default a launch outweighs everything else, so no pass trades one for less traffic or more parallelism.
    """

    launch_cycles: float = math.inf
    """What a kernel costs besides its work."""
    bytes_per_cycle: float = 1
    """The bandwidth between all processors and memory."""
    operations_per_cycle: float = 2
    """The elementwise operations of all processors."""
    macs_per_cycle: float = 1
    """The multiply-accumulates of one processor in a matmul."""
    processors: int = 1
    matmul_tile: tuple[int, int] = (128, 256)
    """The M and N of the results that one processor takes at a time."""
    index_cycles: float = 0
    """What each index of a gather takes, where that does not overlap the transfer."""
    overlaps_epilogues: bool = False
    """Whether elementwise work runs beside a matmul at no cost. Then it is kept there, and never duplicated."""

    @property
    def launch_bytes(self) -> float:
        """The bytes that move in the time of one launch."""
        return self.launch_cycles * self.bytes_per_cycle

    @property
    def large_elements(self) -> float:
        """The float32 elements that take as long to store and load again as a launch does."""
        return self.launch_bytes / _ROUND_TRIP_BYTES

    @property
    def operations_per_round_trip(self) -> float:
        """The operations on an element that take as long as storing it and loading it again."""
        return self.operations_per_cycle * _ROUND_TRIP_BYTES / self.bytes_per_cycle

    def streaming_cycles(self, nbytes: float) -> float:
        """The time of a kernel that only moves so many bytes."""
        return self.launch_cycles + nbytes / self.bytes_per_cycle

    def matmul_tiles(self, batch: int, m: int, n: int) -> int:
        rows, columns = self.matmul_tile
        return batch * math.ceil(m / rows) * math.ceil(n / columns)

    def matmul_cycles(self, batch: int, m: int, n: int, k: int, itemsize: int) -> float:
        """The time of a matmul kernel.

        Its tiles run in waves of one for each processor, and are halved if that still makes one wave. A matrix-vector
        product only streams its matrix.
        """
        streaming = self.streaming_cycles(batch * (m * k + k * n + m * n) * itemsize)
        if min(m, n) <= SKINNY:
            return streaming
        tiles = self.matmul_tiles(batch, m, n)
        waves = 0.5 if 2 * tiles <= self.processors else math.ceil(tiles / self.processors)
        return max(streaming, self.launch_cycles + waves * math.prod(self.matmul_tile) * k / self.macs_per_cycle)


def pays(before: Callable[[Known], float], after: Callable[[Known], float], sizes: Iterable[Size]) -> bool:
    """Whether a change saves enough cycles. Where sizes are dynamic, it is the geometric mean over their ranges."""
    points = sample_points(sorted(symbols(*sizes), key=lambda symbol: symbol.name))
    ratios = (after(known) / before(known) for known in (partial(evaluate, values=point) for point in points))
    return sum(map(math.log, ratios)) < len(points) * math.log(_MARGIN)


@dataclass(frozen=True, kw_only=True)
class CascadeLimits:
    """The sizes that decide which layers a cascade can take."""

    chunk: int
    """Channels are stored, and can be sliced, in multiples of this."""
    tile_bytes: int
    """One tile of a feature map, of the accumulators or of the weights has at most this many bytes."""

    @property
    def most_channels(self) -> int:
        """Returns the most channels in a tile, which would then hold eight 32-bit vectors of their constants."""
        return max(self.tile_bytes // 32, self.chunk)


@dataclass(frozen=True)
class Target:
    """What a device can do, which decides the passes that run and the kernels that they may form."""

    name: str
    precision: DType = dtypes.float32
    """The type that float32 weights and activations are stored in."""
    types: tuple[DType, ...] = dtypes.ALL
    legalized_types: Mapping[DType, DType] = field(default_factory=dict)
    """Types that the device holds as narrower ones."""
    rounds_float64: bool = field(default=False, kw_only=True)
    """Whether the user accepts any value's rounding from float64 to the type that the device holds it in."""
    matrix_types: tuple[DType, ...] = dtypes.ALL
    """Matmuls of other types become a multiplication and a sum."""
    mixed_input_matmuls: bool = field(default=False, kw_only=True)
    """Whether a matmul can multiply floats by int8 weights."""
    alignment: int = 256
    """Every buffer starts at a multiple of this many bytes."""
    row_alignment: int = 16
    """The rows of intermediate tensors are padded to a multiple of this many bytes, where that pays."""
    aligned_operands: tuple[DType, ...] = ()
    """Matrix operands of these types are read only from rows that are aligned so."""
    max_operations: int = 192
    max_operands: int = 12
    """Fusion stops adding to a kernel at this many operands, or at `max_operations`."""
    fits: Callable[[Kernel], bool] | None = field(default=None, compare=False, repr=False)
    """Whether the device has the registers and the on-chip memory for a kernel. None if it has for all."""
    rewrite_kernel: Callable[[Kernel], Kernel] = field(default=lambda x: x, compare=False, repr=False, kw_only=True)
    """Puts a finished kernel in the form that the device's generators take."""
    caches_loads: bool = True
    """Whether loads go through a cache. Otherwise each access to a buffer takes on-chip memory of its own."""
    computes_indices: bool = True
    """Whether a gather can take indices that its own kernel computes. Otherwise they must be in memory."""
    looks_up_bytes: bool = field(default=False, kw_only=True)
    """Whether a kernel can look up bytes that it computes in a table of 256 bytes, even without `computes_indices`."""
    shared_exponents: bool = False
    """Whether its matrix unit works in block floating point, and matmuls that this would harm need full precision."""
    max_head_dim: int = 0
    """The largest head dimension that flash attention takes. Beyond it the scores are materialised."""
    attention_types: tuple[DType, ...] = field(default=(dtypes.bfloat16, dtypes.float16), kw_only=True)
    """The types of the operands that flash attention takes."""
    costs: CostModel = CostModel()
    least_scores: int = 1 << 18
    """Attention with fewer scores is not fused, so that on a GPU the program may still be a megakernel."""
    attention_gradient_types: tuple[DType, ...] = ()
    """The types for which it also fuses attention whose scores have several users, which each compute them again."""
    attention_trains: bool = field(default=False, kw_only=True)
    """Whether flash attention can also apply dropout after its online softmax, and store the log-sum-exp."""
    max_outputs: int = 5
    """The tensors that multi-output fusion may have one kernel store."""
    launch_pointers: int = 0
    """The buffers that a horizontally fused launch can take. With none, a launch makes one call."""
    overwrites: bool = field(default=False, kw_only=True)
    """Whether a large tensor is written over its operand where it can be, to save memory."""
    convolves: bool = False
    """Whether it runs convolutions as implicit GEMMs, which store no im2col buffer."""
    pads: bool = False
    """Whether an implicit GEMM may read outside the image, and so needs no padded copy."""
    channels: int = field(default=1, kw_only=True)
    """An implicit GEMM's input channels are padded with zeros to a multiple of this."""
    least_windows: int = field(default=0, kw_only=True)
    """A smaller im2col buffer is stored, so that on a GPU the program may still be a megakernel."""

    prologues: bool = field(default=False, kw_only=True)
    """Whether a matmul can compute its operands as it reads them."""
    scans: bool = field(default=False, kw_only=True)
    """Whether it has scan kernels. Otherwise a scan is decomposed."""
    grouped_matmuls: bool = field(default=False, kw_only=True)
    """Whether it has grouped GEMM kernels. Otherwise every group multiplies all the rows."""
    atomics: bool = field(default=False, kw_only=True)
    """Whether a scatter of many indices is quicker with integer atomics than in order."""
    transposes_lhs: bool = True
    """Whether a matmul reads its lhs either way round. Otherwise that must be contiguous along K."""

    cascades: CascadeLimits | None = field(default=None, kw_only=True)
    """What it can run as a cascade of layers that stay on the chip. None if it has no cascades."""

    @property
    def has_floats(self) -> bool:
        return dtypes.float32 in self.types

    def is_large(self, shape: Sequence[Size]) -> bool:
        """Whether a tensor's round trip through memory costs more than a launch."""
        return math.prod(map(vmax, shape)) >= self.costs.large_elements

    def storage_dtype(self, dtype: DType) -> DType:
        held = self.legalized_types.get(dtype, dtype)
        if held not in self.types:
            wide = (x for x, narrow in self.legalized_types.items() if narrow in self.types)
            offered = ", ".join(map(str, (*self.types, *wide)))
            raise CompileError(f"{self.name} has no {dtype}; cast to one of {offered}")
        return held
