"""The CUDA dialect of the renderer. It needs no device; its defaults describe an H100."""

from dataclasses import dataclass

from tandem.backends.cstyle.gpu_schedules import gpu_candidates
from tandem.backends.cstyle.module import Candidate, Dialect, device_code
from tandem.backends.cstyle.tile import Schedule
from tandem.backends.cuda import tensor_cores
from tandem.compiler.dtypes import DType
from tandem.compiler.kernel import ContractionKernel, Kernel
from tandem.compiler.target import Target


@dataclass(frozen=True)
class Cuda(Dialect):
    architecture: int = 90
    processors: int = 132
    shared_limit: int = 227 * 1024

    suffix = ".cu"

    @property
    def tensor_types(self) -> tuple[DType, ...]:
        return tensor_cores.TYPES if self.architecture >= 80 else ()

    def target(self, precision: DType) -> Target:
        return Target("cuda", precision, aligned_operands=self.tensor_types)

    def candidates(self, kernel: Kernel) -> list[Candidate]:
        if isinstance(kernel, ContractionKernel) and kernel.operand_type in self.tensor_types:
            return [
                Candidate(*pair) for pair in tensor_cores.costed_schedules(kernel, self.processors, self.shared_limit)
            ]
        return gpu_candidates(kernel)

    def prelude(self) -> str:
        return device_code("cuda/prelude.cuh", "cstyle/common.h", "cuda/tensor_cores.cuh")

    def buffer(self, pointer: str, name: str) -> tuple[str, str]:
        return f"{pointer} RESTRICT {name}", name

    def entry(self, name: str, schedule: Schedule, shared_bytes: int, parameters: str, arguments: str) -> str:
        return (
            f'extern "C" __global__ void __launch_bounds__({schedule.threads})\n'
            f"{name}({parameters}) {{\n"
            "  extern __shared__ __align__(128) char shared[];\n"
            f"  {name}_tile(blockIdx.x, threadIdx.x, shared, {arguments});\n}}\n"
        )
