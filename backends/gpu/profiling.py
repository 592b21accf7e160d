"""The GPU profiler: programs that time each launch, or each stage and wide barrier of a megakernel."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from tandem.backends.gpu.dialect import Dialect
from tandem.backends.gpu.megakernel.renderer import MegakernelRenderer
from tandem.backends.gpu.module import GpuProgram, Module, compile_for_gpu
from tandem.backends.gpu.plan import STATE_WORDS, Batch
from tandem.backends.gpu.runtime import Buffer, Device, DeviceProgram
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.backends.protocol import NO_HOST, AnyArray, Donation, Host, Options, Stats
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.steps import KernelCall
from tandem.compiler.ir.symbolic import evaluate
from tandem.compiler.ir.unbacked import unbacked, upper_bound
from tandem.errors import ConfigError
from tandem.profiles import Profile
from tandem.profiles.parts import Part
from tandem.support import progress


class Timed(DeviceProgram, ABC):
    """A program whose statistics have a profile."""

    how: str

    def __init__(self, device: Device, compiled: GpuProgram, clock_words: int = 0) -> None:
        manifest = replace(compiled.manifest, donations=())  # A handwritten tile may read what it has written.
        with device.active():
            module = Module(manifest, compiled.program.weights, device.build(manifest))
        super().__init__(device, module, STATE_WORDS + clock_words)
        self.has_control_flow = False

    def run(
        self, inputs: Sequence[AnyArray], sizes: Sizes, host: Host = NO_HOST, donate: Collection[Donation] = ()
    ) -> tuple[list[AnyArray], Stats]:
        with self._lock:
            self._sizes = sizes
            self._reset()
            outputs, stats = super().run(inputs, sizes, host, donate)
            with self.device.active():
                parts = tuple(part for part in self._parts() if part.runs)
        return outputs, replace(stats, profile=Profile(f"{self.device.description}, as {self.how}", parts))

    @abstractmethod
    def _reset(self) -> None: ...

    @abstractmethod
    def _parts(self) -> Iterator[Part]: ...

    def _part(self, call: KernelCall | None, blocks: range | None, start: float, seconds: float, *counts: int) -> Part:
        """Returns one row of the profile. `counts` are its runs, bytes and operations."""
        runs, nbytes, operations = counts
        kernel = call.kernel if call else None
        kind = kernel.family if kernel else "barrier"
        extents = [axis.extent for axis in kernel.all_axes] if kernel else []
        if call and len(call.calls) > 1:
            extents.insert(0, len(call.calls))
        shape = "×".join(f"{'≤' if unbacked(x) else ''}{evaluate(upper_bound(x), self._sizes)}" for x in extents)
        roof = self.device.roof(kernel.slots[kernel.matrices[0].slot] if kernel and kernel.matrices else dtypes.float32)
        return Part(call.layers if call else (), kind, shape, blocks, start, seconds, runs, nbytes, operations, roof)


class TimedKernels(Timed):
    """Separate kernels, each of which the host launches and waits for."""

    how = "separate kernels"

    def __init__(self, device: Device, compiled: GpuProgram) -> None:
        super().__init__(device, compiled)
        self._calls = compiled.calls
        self._untimed, self.launch = self.launch, self._timed

    def _reset(self) -> None:
        self._totals = {key: np.zeros(4) for key in self._calls}

    def _timed(self, batch: Batch, buffers: Sequence[Buffer]) -> None:
        for bound in batch.steps:
            call, sizes = self._calls[id(bound.step)], dict(self._sizes)
            kernel = call.kernel
            for size, (which, offset) in zip(kernel.unbacked, bound.buffers[len(kernel.slots) :], strict=False):
                sizes[size] = int(self.device.download(buffers[which], dtypes.int32, (), offset))
            seconds = self.device.seconds(self._untimed, Batch((bound,), on_device=True), buffers)
            self._totals[id(bound.step)] += [
                seconds,
                1,
                *(len(call.calls) * evaluate(size, sizes) for size in kernel.bytes_and_operations),
            ]

    def _parts(self) -> Iterator[Part]:
        start = 0.0
        for key, call in self._calls.items():
            seconds, *counts = self._totals[key].tolist()
            yield self._part(call, None, start, seconds, *map(int, counts))
            start += seconds


class TimedMegakernel(Timed):
    """A megakernel whose warps clock themselves. A stage takes as long as its slowest, and a barrier as the last."""

    def __init__(self, device: Device, compiled: GpuProgram, source: MegakernelRenderer) -> None:
        machine, scope = source.machine, source.scope
        self._timers, self._blocks = source.timers, scope.blocks
        self._zeros = np.zeros((len(self._timers), 3 + scope.blocks * machine.threads // machine.warp), np.int64)
        self.how = f"a single kernel on a {scope.name}"
        if scope.blocks > 1:
            self.how += f" of {scope.blocks} blocks"
        super().__init__(device, compiled, self._zeros.size)

    def _reset(self) -> None:
        with self.device.active():
            self.device.fill(self.state, self._zeros, 8 * STATE_WORDS)

    def _parts(self) -> Iterator[Part]:
        table = self.device.download(self.state, dtypes.int64, self._zeros.shape, 8 * STATE_WORDS)
        ends = np.zeros(self._blocks)
        for _, phase in groupby(zip(self._timers, table, strict=True), lambda pair: pair[0].phase):
            starts = ends.copy()
            for timer, row in phase:
                seconds = int(row[3:].max() if timer.call else row[3:].min()) / self.device.hertz
                start = float(starts[timer.blocks].max())
                ends[timer.blocks] = np.maximum(ends[timer.blocks], start + seconds)
                yield self._part(timer.call, timer.blocks, start, seconds, *(row[:3] // timer.warps).tolist())


def compile_timed(device: Device, graph: Graph, options: Options) -> Timed:
    if options.mode == "single" and not device.hertz:
        raise ConfigError(f"a kernel on {device.name} cannot read a clock, so profile with the mode graph or auto")

    def compile_with(dialect: Dialect) -> Timed:
        choices = ScheduleOverrides(dialect, device.description, options.schedules)
        mode = options.mode if device.hertz else "graph"
        compiled = compile_for_gpu(graph, dialect, options.precision, mode, choices, timed=True)
        if compiled.megakernel:
            return TimedMegakernel(device, compiled, compiled.megakernel)
        return TimedKernels(device, compiled)

    with progress.task(f"Compiling for {device.name}"):
        return device.compile_within_limits(options, compile_with)
