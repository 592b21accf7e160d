"""A program on its way to GPU kernels: its graph after each pass, its kernels' code, and their tuning."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.export import dialect_for
from tandem.backends.gpu.autotuning import Tuned, tune
from tandem.backends.gpu.module import Dialect, as_kernels, program_for
from tandem.backends.gpu.runtime import Device
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.backends.protocol import Options, Stored
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.compiler.passes.precision import in_precision
from tandem.compiler.pipeline import Program, passes
from tandem.errors import ConfigError
from tandem.runtime import runner


@dataclass(frozen=True)
class Generated:
    """A kernel, with the code for each of its schedules."""

    name: str
    kernel: Kernel
    calls: int
    source: str
    dialect: Dialect

    @property
    def family(self) -> str:
        return self.kernel.family

    def __str__(self) -> str:
        shape = "×".join(str(axis.extent) for axis in self.kernel.all_axes)
        schedules = (line[3:] for line in self.source.splitlines() if line.startswith("// "))
        return "\n    ".join([f"{self.name}: {self.family} {shape}, called {self.calls}×", *schedules])

    @property
    def ptx(self) -> str:
        if not isinstance(self.dialect, Cuda):
            raise ConfigError("only a kernel for cuda has PTX; choose that device, which needs no GPU here")
        from tandem.backends.cuda.nvrtc import compile_source

        return compile_source(f"{self.dialect.prelude()}\n{self.source}", self.dialect.architecture, ptx=True).decode()


class Workbench:
    """It shows the mode `graph`. Only tuning needs the device: without it, cuda stands for an H100."""

    def __init__(self, graph: Graph, device: str | None, options: Options, inputs: Sequence[Stored] = ()) -> None:
        self._graph, self._options, self._inputs = graph, options, inputs
        self._device = device or os.environ.get("TANDEM_DEVICE") or get_backend(None).name
        if not self._device.startswith(("cuda", "opencl")):
            raise ConfigError(
                f"the workbench is for kernels, which {self._device} does not have; choose cuda or opencl"
            )
        dialect, self.description = dialect_for(self._device)
        self._dialect = dialect.under(options)

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        """By the name of the pass that each follows."""
        graph, precision = in_precision(
            decompose_unsupported(self._graph, self._dialect.target(self._options.precision)), self._options.precision
        )
        return dict(passes(graph, self._dialect.target(precision)))

    @cached_property
    def _program(self) -> Program:
        return program_for(self._graph, self._dialect, self._options.precision, "graph")

    @property
    def kernels(self) -> list[Generated]:
        """In the order that they first run."""
        choices = ScheduleOverrides(self._dialect, self.description, self._options.schedules)
        functions = as_kernels(self._program, self._dialect, choices).functions
        calls = Counter(call.kernel for call in self._program.calls)
        return [
            Generated(
                x.variants[0].name.rpartition("_")[0], *counted, "".join(v.source for v in x.variants), self._dialect
            )
            for x, counted in zip(functions, calls.items(), strict=True)
        ]

    def tune(self, seconds: float = 60) -> list[Tuned]:
        """Later compilations for this device take the winners, at these inputs' sizes. The slowest comes first."""
        backend, signature = get_backend(self._device), self._program.signature
        assert isinstance(backend, Device)
        if not seconds > 0:
            raise ConfigError(f"tuning needs some time, not {seconds} seconds")
        return tune(backend, self._program, *runner.fitted(signature, self._inputs), seconds, self._dialect)
