"""The CUDA dialect of the renderer. It needs no device; its defaults describe an H100."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tandem.backends.cuda import attention, hopper, tensor_cores
from tandem.backends.gpu.megakernel.machine import GpuModel, SyncScope
from tandem.backends.gpu.module import Candidate, Dialect, device_code
from tandem.backends.gpu.schedules import gpu_alternatives, gpu_candidates, gpu_stage_schedule, on_gpu
from tandem.backends.gpu.tile import Schedule
from tandem.backends.protocol import Options
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import AttentionKernel, Kernel, MatmulKernel
from tandem.compiler.ir.symbolic import Size, Symbol, is_multiple, substitute
from tandem.compiler.target import CostModel, Target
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

    suffix, most_pointers = ".cu", 480

    @property
    def tensor_types(self) -> tuple[DType, ...]:
        return tensor_cores.TYPES if self.architecture >= 80 else ()

    @property
    def warpgroup_types(self) -> tuple[DType, ...]:
        return (*tensor_cores.TYPES, *dtypes.FLOAT8, *[dtypes.float32] * self.tf32) if self.architecture == 90 else ()

    def under(self, options: Options) -> "Cuda":
        return replace(self, tf32=options.tf32)

    def target(self, precision: DType) -> Target:
        head = attention.HEAD_WIDTH * (self.architecture == 90)
        aligned = self.warpgroup_types or self.tensor_types
        costs = replace(H100_COSTS, processors=self.processors)
        target = Target("cuda", precision, aligned_operands=aligned, head_width=head, costs=costs)
        return on_gpu(replace(target, launch_pointers=self.most_pointers))

    def candidates(self, kernel: Kernel) -> list[Candidate]:
        if isinstance(kernel, AttentionKernel):
            return [Candidate(attention.attention_schedule(kernel, self.processors, self.shared_limit))]
        costed: Sequence[tuple[Schedule, Size]] = ()
        if isinstance(kernel, MatmulKernel) and kernel.operand_type in self.warpgroup_types:
            suits = not (kernel.is_skinny or kernel.full_precision)
            costed = hopper.costed_schedules(kernel, self.processors) if suits else ()
        if not costed and isinstance(kernel, MatmulKernel) and self._suits_tensor_cores(kernel):
            costed = tensor_cores.costed_schedules(kernel, self.processors, self.shared_limit)
        return [Candidate(*pair) for pair in costed] or gpu_candidates(kernel, self.machine)

    def alternatives(self, kernel: Kernel) -> list[Schedule]:
        others: Sequence[Schedule]
        match (defaults := [candidate.schedule for candidate in self.candidates(kernel)])[0]:
            case attention.Streamed():
                others = attention.streamed_schedules(self.processors)
            case hopper.Warpgroups():
                others = [*(replace(x, blocks=self.processors) for x in hopper.OTHER_SHAPES), *defaults]
            case tensor_cores.TensorCores():
                others = defaults
            case _:
                others = gpu_alternatives(kernel)
        return [schedule for schedule in others if schedule.shared_bytes(kernel) <= self.shared_limit]

    def _suits_tensor_cores(self, kernel: Kernel) -> bool:
        return isinstance(kernel, MatmulKernel) and kernel.operand_type in self.tensor_types and not kernel.is_skinny

    @property
    def machine(self) -> GpuModel:
        """Its times were measured on an H100."""
        cluster = 16 if self.architecture in (90, 100) and self.processors > 100 else 8
        clusters = [SyncScope("cluster", cluster, 800)] * (self.architecture >= 90)
        return GpuModel(
            self.processors,
            most_buffers=4000 if self.architecture >= 70 else 500,
            launch=1800,
            steering=8000,
            shuffles=True,
            shared_bytes=self.shared_limit - tensor_cores.STAGE_SCRATCH,
            scopes=(*clusters, SyncScope("grid", self.processors, 1900)),
            matrix_lanes=900 * bool(self.tensor_types),
            cache_bytes=self.cache_bytes,
            attended=True,
            watchdog=self.watchdog,
        )

    def stage_schedule(self, kernel: Kernel, blocks: int, near: frozenset[int]) -> Schedule:
        if self._suits_tensor_cores(kernel):
            assert isinstance(kernel, MatmulKernel)
            origin: dict[Symbol, Size] = dict.fromkeys(kernel.all_axes, 0)
            operands = kernel.lhs, kernel.rhs
            if all(x.slot not in near and is_multiple(substitute(x.offset, origin), 8) for x in operands):
                return tensor_cores.STAGE
        return gpu_stage_schedule(kernel, self.machine, blocks, near)

    def megakernel_prelude(self) -> str:
        return device_code("cuda/megakernel.cuh")

    def prelude(self) -> str:
        return device_code(
            "cuda/prelude.cuh", "gpu/common.h", "cuda/tensor_cores.cuh", "cuda/hopper.cuh", "cuda/attention.cuh"
        )

    def buffer(self, pointer: str, name: str) -> tuple[str, str]:
        """Not restricted, since a load through the read-only cache could then start before the last kernel ends."""
        return f"{pointer} {name}", name

    def entry(self, name: str, schedule: Schedule, shared_bytes: int, parameters: str, arguments: str) -> str:
        if shared_bytes > self.shared_limit:
            raise ConfigError(f"{schedule} needs {shared_bytes:,} bytes of shared memory, of {self.shared_limit:,}")
        bounds = f"__launch_bounds__({schedule.threads}, {getattr(schedule, 'resident', 0)})"
        cluster = f" __cluster_dims__({size})" if (size := getattr(schedule, "cluster", 1)) > 1 else ""
        return (
            f'extern "C" __global__ void {bounds}{cluster}\n'
            f"{name}({parameters}) {{\n"
            "  extern __shared__ __align__(128) char shared[];\n"
            "  follow_last_kernel();\n"
            f"  {name}_tile(blockIdx.x, threadIdx.x, shared, {arguments});\n}}\n"
        )
