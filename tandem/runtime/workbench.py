"""The kernel workbench: a program after each pass, the code of its GPU kernels, and their autotuning."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.export import dialect_for
from tandem.backends.gpu.autotuning import Tuned, tune
from tandem.backends.gpu.dialect import Candidate, Dialect
from tandem.backends.gpu.module import Choose, GpuProgram, Launch, compile_for_gpu, target_for
from tandem.backends.gpu.runtime import Device
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.backends.protocol import AnyArray, Options
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Signature
from tandem.compiler.ir.steps import KernelCall, walk
from tandem.compiler.pipeline import passes, stages
from tandem.compiler.tile.builder import Schedule
from tandem.errors import ConfigError
from tandem.runtime import runner


@dataclass(frozen=True)
class Generated:
    """A kernel, with the code for each of its schedules."""

    name: str
    kernel: Kernel
    calls: int
    schedules: tuple[str, ...]
    source: str
    dialect: Dialect
    _chosen: tuple[Schedule, ...] = field(repr=False)

    @property
    def family(self) -> str:
        return self.kernel.family

    def __str__(self) -> str:
        shape = "×".join(str(axis.extent) for axis in self.kernel.all_axes)
        return "\n    ".join([f"{self.name}: {self.family} {shape}, called {self.calls}×", *self.schedules])

    @property
    def tiles(self) -> str:
        """The tile program of each schedule after the tile passes, which is what its source is rendered from."""
        return "\n\n".join(f"# {x}\n{self.dialect.tile_program(self.kernel, x)}" for x in self._chosen)

    @property
    def ptx(self) -> str:
        if not isinstance(self.dialect, Cuda):
            raise ConfigError("only a kernel for cuda has PTX; choose that device, which needs no GPU here")
        from tandem.backends.cuda.nvrtc import compile_source

        return compile_source(f"{self.dialect.prelude()}\n{self.source}", self.dialect.architecture, ptx=True).decode()


class Workbench:
    """A compilation in the mode `graph`. Only tuning needs the device: without one, cuda stands for an H100."""

    def __init__(self, graph: Graph, device: str | None, options: Options, inputs: Sequence[AnyArray] = ()) -> None:
        self._graph, self._options, self._inputs = graph, options, inputs
        self._device = device or os.environ.get("TANDEM_DEVICE") or get_backend(None).name
        if not self._device.startswith(("cuda", "opencl")):
            raise ConfigError(
                f"the workbench is for kernels, which {self._device} does not have; choose cuda or opencl"
            )
        dialect, self.description = dialect_for(self._device)
        self._dialect = dialect.under(options)
        self._target = target_for(self._dialect, options.precision, "graph")

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        """The graph after each pass before fusion, by the name of the pass."""
        return dict(passes(self._graph, self._target))

    @cached_property
    def stages(self) -> dict[str, str]:
        """The text of the program after every pass, down to its kernels and planned memory."""
        return dict(stages(self._graph, self._target))

    @property
    def kernels(self) -> list[Generated]:
        """The kernels, in the order that they first run."""
        overrides = ScheduleOverrides(self._dialect, self.description, self._options.schedules)
        offered: dict[tuple[Kernel, str], Schedule] = {}

        def choose(kernel: Kernel, defaults: list[Candidate]) -> list[Candidate]:
            candidates = overrides(kernel, defaults)
            offered.update({(kernel, str(x.schedule)): x.schedule for x in candidates})
            return candidates

        compiled = self._compile(choose)
        calls: dict[int, list[KernelCall]] = defaultdict(list)
        for launch in walk(compiled.manifest.launches):
            if isinstance(launch, Launch):
                calls[launch.function] += compiled.calls[id(launch)].calls
        return [
            Generated(
                name=function.variants[0].name.rpartition("_")[0],
                kernel=calls[number][0].kernel,
                calls=len(calls[number]),
                schedules=tuple(variant.schedule for variant in function.variants),
                source="".join(variant.source for variant in function.variants),
                dialect=self._dialect,
                _chosen=tuple(offered[calls[number][0].kernel, variant.schedule] for variant in function.variants),
            )
            for number, function in enumerate(compiled.manifest.functions)
        ]

    def _compile(self, choose: Choose | None) -> GpuProgram:
        return compile_for_gpu(self._graph, self._dialect, self._options.precision, "graph", choose)

    def tune(self, seconds: float = 60) -> list[Tuned]:
        """Autotunes the kernels at these inputs' sizes, slowest first. Later compilations take the winners."""
        backend, signature = get_backend(self._device), Signature.of(self._graph)
        assert isinstance(backend, Device)
        if not seconds > 0:
            raise ConfigError(f"tuning needs some time, not {seconds} seconds")
        return tune(backend, self._dialect, self._compile(None), *runner.fitted(signature, self._inputs), seconds)
