"""All that the compiler needs to know of a device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.symbolic import Size, vmax
from tandem.errors import CompileError


@dataclass(frozen=True)
class Target:
    name: str
    precision: DType = dtypes.float32
    """The type that float32 weights and activations are stored in."""
    types: tuple[DType, ...] = dtypes.ALL
    legalized_types: Mapping[DType, DType] = field(default_factory=dict)
    """Types that the device holds as narrower ones."""
    rounds_float64: bool = field(default=False, kw_only=True)
    """Whether the user accepts any value's rounding from float64 to its stand-in."""
    matrix_types: tuple[DType, ...] = dtypes.ALL
    """Products of other types become a multiplication and a sum."""
    alignment: int = 256
    """Every buffer starts at a multiple of this many bytes."""
    row_alignment: int = 16
    """The rows of intermediate tensors are padded to a multiple of this many bytes, where that pays."""
    aligned_operands: tuple[DType, ...] = ()
    """Matrix operands of these types are read only from rows that are aligned so."""
    max_operations: int = 192
    max_operands: int = 12
    """With `max_operations`, where fusion stops adding to a kernel."""
    caches_loads: bool = True
    """Whether loads go through a cache. Otherwise each access to a buffer takes on-chip memory of its own."""
    shared_exponents: bool = False
    """Whether its matrix unit works in block floating point, and matmuls that this would harm need full precision."""
    head_width: int = 0
    """The most features of attention that it runs without storing the scores."""
    processors: int = 1
    """A long reduction with fewer results is cut into parts, so that each of these has one."""

    large: float = math.inf
    """Elements from which a tensor's trips through memory cost more than to start a kernel or to compute it again."""

    least_scores: int = 1 << 18
    """Attention with fewer is not fused: on a GPU, the program may then suit a single kernel."""
    attends_again: bool = True
    """Whether it also fuses attention whose scores have several users, each of which computes them again."""
    max_outputs: int = 1
    """Tensors that one kernel may store."""
    hides_epilogues: bool = False
    """Whether elementwise work takes no time beside a product, and so much elsewhere that none is worth repeating."""
    overwrites: bool = field(default=False, kw_only=True)
    """Whether a large tensor is written over its operand where it can be, to save memory."""
    convolves: bool = False
    """Whether its products read the windows of an image where they lie."""
    pads: bool = False
    """Whether such a read may reach outside the image."""
    channels: int = field(default=1, kw_only=True)
    """It takes so many at once, so an image is given zeros up to a multiple."""
    least_windows: int = field(default=0, kw_only=True)
    """Windows with fewer elements in all are stored: on a GPU, the program may then suit a single kernel."""

    turns_lhs: bool = True
    """If not, a product's lhs must be contiguous along the depth."""

    def is_large(self, shape: Sequence[Size]) -> bool:
        return math.prod(map(vmax, shape)) >= self.large

    def storage_dtype(self, dtype: DType) -> DType:
        held = self.legalized_types.get(dtype, dtype)
        if held not in self.types:
            offered = ", ".join(map(str, (*self.types, *self.legalized_types)))
            raise CompileError(f"{self.name} has no {dtype}; cast to one of {offered}")
        return held
