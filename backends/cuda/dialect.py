"""The CUDA dialect of the renderer. It needs no device; its defaults describe an H100."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tandem.backends.cuda import schedules
from tandem.backends.cuda.matrix_instructions import instructions
from tandem.backends.cuda.renderer import CudaRenderer
from tandem.backends.cuda.warp_specialization import specialize_warps, use_tma
from tandem.backends.gpu.dialect import Candidate, Dialect, device_code, tile_target
from tandem.backends.gpu.megakernel.machine import GpuModel, SyncScope
from tandem.backends.gpu.renderer import TileFunction
from tandem.backends.gpu.schedules import (
    ATTENTION_TYPES,
    SIMT_ATTENTIONS,
    gpu_alternatives,
    gpu_candidates,
    gpu_stage_schedule,
    on_gpu,
)
from tandem.backends.protocol import Options
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import AttentionKernel, Kernel, MatmulKernel
from tandem.compiler.ir.symbolic import Size, Symbol, is_multiple, substitute
from tandem.compiler.target import CostModel, Target
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.builders.attention import MmaAttention, WarpSpecializedAttention
from tandem.compiler.tile.builders.flash_attention import FlashAttention
from tandem.compiler.tile.builders.gemm import MultistageGemm, WarpSpecializedGemm
from tandem.compiler.tile.dots import WARP
from tandem.compiler.tile.ir import MatrixInstruction
from tandem.compiler.tile.passes import PORTABLE_PASSES, TilePass
from tandem.compiler.tile.passes.dead_code import eliminate_dead_code
from tandem.compiler.tile.passes.masks import simplify_masks
from tandem.compiler.tile.passes.pipelining import software_pipeline, use_async_copies
from tandem.compiler.tile.passes.shared_memory import allocate, swizzle
from tandem.compiler.tile.passes.vectorize import vectorize
from tandem.errors import ConfigError

H100_COSTS = CostModel(
    launch_cycles=2048, bytes_per_cycle=2048, operations_per_cycle=4096, macs_per_cycle=4096, processors=132
)
"""The figures of `Cuda.machine` in powers of two, with the data sheet's rate for 16-bit matmuls. An elementwise
operation is taken as four instructions."""


@dataclass(frozen=True)
class Cuda(Dialect):
    architecture: int = 90
    processors: int = 132
    shared_limit: int = 227 * 1024
    cache_bytes: int = 50 << 20
    tf32: bool = field(default=False, kw_only=True)
    watchdog: bool = field(default=False, kw_only=True)

    suffix, renderer, warp, most_pointers = ".cu", CudaRenderer, WARP, 480

    def instructions(self, kind: str) -> dict[DType, MatrixInstruction]:
        return instructions(kind, self.architecture, tf32=self.tf32)

    def under(self, options: Options) -> "Cuda":
        return replace(self, tf32=options.tf32)

    def target(self, precision: DType) -> Target:
        aligned = tuple(self.instructions("mma") | self.instructions("wgmma"))
        costs = replace(H100_COSTS, processors=self.processors)
        target = Target("cuda", precision, aligned_operands=aligned, max_head_dim=schedules.MAX_HEAD_DIM, costs=costs)
        # Without tensor cores, a gradient that computes the scores again is slower than one that stores them.
        target = replace(target, attention_gradient_types=tuple(x for x in aligned if x.itemsize == 2))
        if not self.tf32:  # Flash attention has no tf32 dot, and separate matmuls on tensor cores are quicker.
            target = replace(target, attention_types=ATTENTION_TYPES)
        return on_gpu(replace(tile_target(target), launch_pointers=self.most_pointers))

    def candidates(self, kernel: Kernel) -> list[Candidate]:
        if isinstance(kernel, AttentionKernel):
            most = schedules.most_keys(kernel)
            return [Candidate(next(x for x in self._attentions(kernel) if x.keys <= most and self._fits(x, kernel)))]
        costed: Sequence[tuple[Schedule, Size]] = ()
        if isinstance(kernel, MatmulKernel):
            if wgmma := self._instruction("wgmma", kernel):
                costed = schedules.specialized_gemms(kernel, wgmma, self.processors)
            if not costed and (mma := self._instruction("mma", kernel)):
                costed = schedules.multistage_gemms(kernel, mma, self.processors, self.shared_limit)
        return [Candidate(*pair) for pair in costed] or gpu_candidates(kernel, self.machine)

    def alternatives(self, kernel: Kernel) -> list[Schedule]:
        others: Sequence[Schedule]
        match (defaults := [candidate.schedule for candidate in self.candidates(kernel)])[0]:
            case _ if isinstance(kernel, AttentionKernel):
                others = self._attentions(kernel)
            case WarpSpecializedGemm(instruction=instruction):
                others = [*schedules.other_specialized_gemms(instruction, self.processors), *defaults]
            case MultistageGemm():
                others = defaults
            case _:
                others = gpu_alternatives(kernel, self.machine)
        return [schedule for schedule in others if self._fits(schedule, kernel)]

    def _fits(self, schedule: Schedule, kernel: Kernel) -> bool:
        return schedule.shared_bytes(kernel) <= self.shared_limit

    def _instruction(self, kind: str, kernel: MatmulKernel) -> MatrixInstruction | None:
        return None if kernel.is_skinny or kernel.full_precision else self.instructions(kind).get(kernel.operand_type)

    def _attentions(self, kernel: AttentionKernel) -> Sequence[FlashAttention]:
        """Returns the schedules of flash attention, the most promising first. Tensor cores need one 16-bit type."""
        dtype, *others = {kernel.slots[access.slot] for access in kernel.matrices}
        if not others and dtype.itemsize == 2:
            if wgmma := self.instructions("wgmma").get(dtype):
                return schedules.specialized_attentions(wgmma, self.processors)
            if mma := self.instructions("mma").get(dtype):
                return schedules.mma_attentions(mma)
        return SIMT_ATTENTIONS

    def tile_passes(self, schedule: Schedule) -> tuple[TilePass, ...]:
        if isinstance(schedule, WarpSpecializedGemm | WarpSpecializedAttention):
            specialize = partial(specialize_warps, cluster=getattr(schedule, "cluster", 1))
            return (
                swizzle,
                allocate,
                use_tma,
                simplify_masks,
                vectorize,
                use_async_copies,
                specialize,
                eliminate_dead_code,
            )
        if isinstance(schedule, MultistageGemm | MmaAttention):
            return *PORTABLE_PASSES[:-1], use_async_copies, software_pipeline
        return PORTABLE_PASSES

    @property
    def machine(self) -> GpuModel:
        """The model of the GPU, whose times were measured on an H100."""
        cluster = 16 if self.architecture in (90, 100) and self.processors > 100 else 8
        clusters = [SyncScope("cluster", cluster, 800)] if self.architecture >= 90 else []
        return GpuModel(
            self.processors,
            most_buffers=4000 if self.architecture >= 70 else 500,
            launch=1800,
            branch_cost=8000,
            shuffles=True,
            shared_bytes=self.shared_limit - schedules.STAGE_SCRATCH,
            scopes=(*clusters, SyncScope("grid", self.processors, 1900)),
            matrix_lanes=900 if self.instructions("mma") else 0,
            cache_bytes=self.cache_bytes,
            host_can_reach=True,
            watchdog=self.watchdog,
        )

    def stage_schedule(self, kernel: Kernel, blocks: int, in_shared: frozenset[int]) -> Schedule:
        if isinstance(kernel, MatmulKernel) and (mma := self._instruction("mma", kernel)):
            origin: dict[Symbol, Size] = dict.fromkeys(kernel.all_axes, 0)
            operands = kernel.lhs, kernel.rhs
            if all(x.slot not in in_shared and is_multiple(substitute(x.offset, origin), 8) for x in operands):
                return schedules.stage_gemm(mma)
        return gpu_stage_schedule(kernel, self.machine, blocks, in_shared)

    def megakernel_prelude(self) -> str:
        return device_code("cuda/megakernel.cuh")

    def prelude(self) -> str:
        return device_code("cuda/prelude.cuh", "gpu/common.h", "cuda/tensor_cores.cuh", "cuda/hopper.cuh")

    def kernel_source(self, name: str, kernel: Kernel, schedule: Schedule, calls: int) -> tuple[str, TileFunction]:
        source, function = super().kernel_source(name, kernel, schedule, calls)
        if (needed := function.shared_bytes) > self.shared_limit:
            raise ConfigError(f"{schedule} needs {needed:,} bytes of shared memory, of {self.shared_limit:,}")
        return source, function
