"""Programs that time their parts: each kernel, or each stage and wide barrier of a single kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem.backends.cstyle.module import Manifest, Module, as_kernels, as_single, single_source
from tandem.backends.cstyle.plan import STATE_WORDS, Batch, Plan, make_plan
from tandem.backends.cstyle.runtime import Buffer, Device, DeviceProgram
from tandem.backends.cstyle.single.source import Source
from tandem.backends.protocol import Options
from tandem.compiler import dtypes
from tandem.compiler.graph import Graph
from tandem.compiler.program import Program, compile_graph
from tandem.compiler.signature import Sizes
from tandem.compiler.steps import Call, walk
from tandem.compiler.symbolic import evaluate
from tandem.errors import ConfigError


@dataclass
class Timing:
    """Totals over all the runs of one part."""

    call: Call | None
    """None for a barrier."""
    blocks: int | None = None
    runs: int = 0
    seconds: float = 0.0
    nbytes: int = 0
    operations: int = 0


class TimedKernels(DeviceProgram):
    """The host steers, and waits for each kernel."""

    def __init__(self, device: Device, program: Program) -> None:
        super().__init__(device, _built(device, as_kernels(program, device.dialect), program))
        pairs = zip(walk(self.manifest.launches), walk(program.steps), strict=True)
        self._timings = {id(launch): Timing(call) for launch, call in pairs if isinstance(call, Call)}
        self._untimed, self.launch = self.launch, self._timed
        self._sizes: Sizes = {}
        self.plan = self._plan  # type: ignore[assignment]

    def _plan(self, values: tuple[int, ...]) -> Plan:
        self._sizes = dict(zip(self.signature.dims, values, strict=True))
        return make_plan(self.manifest, self._sizes, steers=False)

    def _timed(self, batch: Batch, buffers: Sequence[Buffer]) -> None:
        for bound in batch.steps:
            timing = self._timings[id(bound.step)]
            assert timing.call
            kernel, sizes = timing.call.kernel, dict(self._sizes)
            for size, (which, offset) in zip(kernel.measured, bound.buffers[len(kernel.slots) :], strict=False):
                sizes[size] = int(self.device.download(buffers[which], dtypes.int32, (), offset))
            nbytes, operations = (evaluate(size, sizes) for size in kernel.effort)
            timing.seconds += self.device.seconds(self._untimed, Batch((bound,), on_device=True), buffers)
            timing.runs, timing.nbytes = timing.runs + 1, timing.nbytes + nbytes
            timing.operations += operations

    def take_timings(self) -> list[Timing]:
        taken, self._timings = self._timings, {key: Timing(timing.call) for key, timing in self._timings.items()}
        return list(taken.values())


class TimedSingle(DeviceProgram):
    """Each warp clocks its own share. A stage takes as long as its slowest warp, and a barrier as its last block waits."""

    def __init__(self, device: Device, program: Program, source: Source) -> None:
        manifest, machine = as_single(program, device.dialect, source), device.dialect.machine
        self._source, self._shape = (
            source,
            (len(source.timers), 3 + source.scope.blocks * machine.threads // machine.warp),
        )
        super().__init__(device, _built(device, manifest, program), STATE_WORDS + int(np.prod(self._shape)))

    def take_timings(self) -> list[Timing]:
        with self.device.active():
            counts = self.device.download(self.state, dtypes.int64, self._shape, 8 * STATE_WORDS)
            self.device.fill(self.state, np.zeros_like(counts), 8 * STATE_WORDS)
        timings = []
        for timer, row in zip(self._source.timers, counts, strict=True):
            runs, nbytes, operations = (row[:3] // timer.warps).tolist()
            cycles = int(row[3:].max() if timer.call else row[3:].min())
            timings.append(Timing(timer.call, timer.blocks, runs, cycles / self.device.hertz, nbytes, operations))
        return timings


def _built(device: Device, manifest: Manifest, program: Program) -> Module:
    with device.active():
        return Module(manifest, program.weights, device.build(manifest))


def compile_timed(device: Device, graph: Graph, options: Options) -> TimedKernels | TimedSingle:
    if options.mode == "single" and not device.hertz:
        raise ConfigError(f"a kernel on {device.name} cannot read a clock, so profile with the mode graph or auto")
    program = compile_graph(graph, device.dialect.target(options.precision))
    source = single_source(program, device.dialect, options.mode, timed=True) if device.hertz else None
    return TimedSingle(device, program, source) if source else TimedKernels(device, program)
