"""The OpenCL dialect of the renderer. It needs no device."""

from dataclasses import dataclass

from tandem.backends.cstyle.gpu_schedules import gpu_candidates
from tandem.backends.cstyle.module import Candidate, Dialect, device_code
from tandem.backends.cstyle.tile import Schedule
from tandem.backends.opencl.cpu import cpu_schedule
from tandem.compiler import dtypes
from tandem.compiler.dtypes import DType
from tandem.compiler.kernel import Kernel
from tandem.compiler.target import Target


@dataclass(frozen=True)
class OpenCL(Dialect):
    is_cpu: bool = False
    has_double: bool = True

    suffix = ".cl"

    def target(self, precision: DType) -> Target:
        types = tuple(dtype for dtype in dtypes.ALL if self.has_double or dtype != dtypes.float64)
        return Target("this OpenCL device", precision, types)

    def candidates(self, kernel: Kernel) -> list[Candidate]:
        return [Candidate(cpu_schedule(kernel))] if self.is_cpu else gpu_candidates(kernel)

    def prelude(self) -> str:
        return device_code("opencl/prelude.cl", *["opencl/cpu.cl"] * self.is_cpu, "cstyle/common.h")

    def buffer(self, pointer: str, name: str) -> tuple[str, str]:
        return f"GLOBAL char* {name}, i64 {name}_offset", f"({pointer})({name} + {name}_offset)"

    def entry(self, name: str, schedule: Schedule, shared_bytes: int, parameters: str, arguments: str) -> str:
        scratch = f"  __local ulong2 shared[{-(-shared_bytes // 16)}];\n" if shared_bytes else ""
        thread = "get_local_id(0)" if schedule.threads > 1 else "0"
        return (
            f"__kernel __attribute__((reqd_work_group_size({schedule.threads}, 1, 1)))\n"
            f"void {name}({parameters}) {{\n{scratch}"
            f"  {name}_tile(get_group_id(0), {thread}, (SHARED char*){'shared' if scratch else 0}, {arguments});\n}}\n"
        )
