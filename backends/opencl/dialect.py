"""The OpenCL dialect of the renderer. It needs no device."""

from dataclasses import astuple, dataclass, replace

from tandem.backends.gpu.dialect import Candidate, Dialect, device_code, tile_target
from tandem.backends.gpu.limits import BlockLimits
from tandem.backends.gpu.megakernel.machine import GpuModel
from tandem.backends.gpu.schedules import ATTENTION_TYPES, gpu_alternatives, gpu_candidates, gpu_stage_schedule, on_gpu
from tandem.backends.opencl.cpu import cpu_alternatives, cpu_schedule
from tandem.backends.opencl.renderer import OpenCLRenderer
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.target import CostModel, Target
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.dots import WARP

ANY_GPU = BlockLimits(threads=256, shared_bytes=32 << 10)
"""AMD's largest work-group, and the local memory that OpenCL 1.2 promises."""
TYPICAL_COSTS = CostModel(launch_cycles=16384, bytes_per_cycle=256, operations_per_cycle=512, macs_per_cycle=64)
"""OpenCL tells nothing of a device's speed, so these are estimates: a launch of about 10 µs, and 400 GB/s."""
_MAX_HEAD_DIM = 256
"""The largest head dimension for which some schedule of flash attention fits that local memory."""
_SCRATCH_BYTES = 2 << 10
"""The local memory that a megakernel keeps for its stages' reductions."""
_LEAST_LOCAL_BYTES = 8 << 10
"""The smallest GPU matmul needs this much, in float64."""


@dataclass(frozen=True)
class OpenCL(Dialect):
    is_cpu: bool = False
    has_double: bool = True
    processors: int = 32
    argument_bytes: int = 1024
    limits: BlockLimits = ANY_GPU
    largest_buffer: int | None = None

    suffix, renderer = ".cl", OpenCLRenderer

    @property
    def is_serial(self) -> bool:
        """Whether a tile is one work-item, as on a CPU or where work-groups are too small for a GPU's schedules."""
        return self.is_cpu or self.limits.threads < WARP or self.limits.shared_bytes < _LEAST_LOCAL_BYTES

    @property
    def default_limits(self) -> BlockLimits:
        """Defaults stay within what any GPU allows, since few drivers let every kernel have more."""
        return BlockLimits(*map(min, astuple(self.limits), astuple(ANY_GPU)))

    def target(self, precision: DType) -> Target:
        types = tuple(dtype for dtype in dtypes.ALL if self.has_double or dtype != dtypes.float64)
        costs = replace(TYPICAL_COSTS, processors=self.processors)
        target = Target("this OpenCL device", precision, types, costs=costs)
        if self.is_serial or self.limits.shared_bytes >= ANY_GPU.shared_bytes:
            target = replace(target, max_head_dim=_MAX_HEAD_DIM, attention_types=ATTENTION_TYPES)
        return tile_target(target if self.is_serial else on_gpu(target))

    def candidates(self, kernel: Kernel) -> list[Candidate]:
        if self.is_serial:
            return [Candidate(cpu_schedule(kernel))]
        defaults = gpu_candidates(kernel, self.machine)
        return [replace(x, schedule=self.default_limits.fitted(x.schedule, kernel)) for x in defaults]

    def alternatives(self, kernel: Kernel) -> list[Schedule]:
        if self.is_serial:
            return cpu_alternatives(kernel)
        limits = replace(self.limits, threads=self.default_limits.threads)
        return [schedule for schedule in gpu_alternatives(kernel, self.machine) if limits.allow(schedule, kernel)]

    @property
    def machine(self) -> GpuModel:
        gpu = GpuModel(self.processors, most_buffers=self.argument_bytes // 8 - 4, launch=10_000, branch_cost=30_000)
        if self.is_serial:
            core = replace(gpu, launch=40_000, branch_cost=100_000, threads=1, warp=1, lanes=16)
            return replace(core, global_bandwidth=16, shared_latency=2, global_latency=4)
        threads, local_bytes = astuple(self.default_limits)
        return replace(gpu, threads=1 << threads.bit_length() - 1, shared_bytes=local_bytes - _SCRATCH_BYTES)

    def stage_schedule(self, kernel: Kernel, blocks: int, in_shared: frozenset[int]) -> Schedule:
        return cpu_schedule(kernel) if self.is_serial else gpu_stage_schedule(kernel, self.machine, blocks, in_shared)

    def megakernel_prelude(self) -> str:
        return device_code("opencl/megakernel.cl")

    def prelude(self) -> str:
        functions = ["opencl/cpu.cl"] if self.is_serial else []
        return device_code("opencl/prelude.cl", *functions, "gpu/common.h")
