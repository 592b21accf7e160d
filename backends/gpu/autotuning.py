"""Autotuning: tries other schedules for each kernel of a program, on the very data that the kernel meets in a run."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandem.backends.gpu.dialect import Candidate, Dialect
from tandem.backends.gpu.module import GpuProgram, Module, as_kernels
from tandem.backends.gpu.plan import Batch, BoundStep, make_plan
from tandem.backends.gpu.runtime import Buffer, Device, DeviceProgram, Launcher
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.backends.protocol import AnyArray
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.steps import KernelCall
from tandem.compiler.ir.symbolic import evaluate
from tandem.compiler.tile.builder import Schedule
from tandem.errors import CompileError, DeviceError
from tandem.support import progress

_RUNS = 5
"""The timed runs of each candidate."""
_MARGIN = 0.97
"""A winner must take less than this share of the default's time."""
_TOLERANCES = {1: 1e-1, 2: 1e-2, 4: 1e-4, 8: 1e-10}
"""The relative L2 error that a candidate may have, by the bytes of a float."""


@dataclass(frozen=True)
class Tuned:
    name: str
    runs: int
    default: float
    best: float
    """The seconds of one run under the best schedule, as `default` is under the default."""
    winner: Schedule | None
    """None if it is the default."""
    tried: int
    wrong: int
    """Candidates that did not build, or gave another result."""


def tune(
    device: Device, dialect: Dialect, compiled: GpuProgram, inputs: Sequence[AnyArray], sizes: Sizes, seconds: float
) -> list[Tuned]:
    """One run finds the time of each kernel. In a second, each has that share of the seconds that are left.

    `compiled` must be separate kernels under their default schedules.
    """
    return _Tuner(device, dialect, compiled, sizes, time.monotonic() + seconds).tuned(inputs)


class _Tuner(DeviceProgram):
    def __init__(self, device: Device, dialect: Dialect, compiled: GpuProgram, sizes: Sizes, deadline: float) -> None:
        with device.active():
            module = Module(compiled.manifest, compiled.program.weights, device.build(compiled.manifest))
        super().__init__(device, module)
        self._dialect, self._calls, self._program = dialect, compiled.calls, compiled.program
        self._sizes, self._deadline, self._default = sizes, deadline, self.launch
        self.has_control_flow, self._choices = False, ScheduleOverrides(dialect, device.description)
        self._runs, self._times, self._found = Counter[Kernel](), dict[Kernel, float](), list[Tuned]()

    def tuned(self, inputs: Sequence[AnyArray]) -> list[Tuned]:
        for visit in (self._time, self._search):
            self.launch = partial(self._each, visit)
            self.run(inputs, self._sizes)
        return sorted(self._found, key=lambda x: -x.default * x.runs)

    def _each(
        self, visit: Callable[[KernelCall, Batch, Sequence[Buffer]], None], batch: Batch, buffers: Sequence[Buffer]
    ) -> None:
        for bound in batch.steps:
            visit(self._calls[id(bound.step)], Batch((bound,), on_device=True), buffers)

    def _time(self, call: KernelCall, batch: Batch, buffers: Sequence[Buffer]) -> None:
        self._runs[call.kernel] += 1
        self._times[call.kernel] = self._times.get(call.kernel, 0) + self.device.seconds(self._default, batch, buffers)

    def _search(self, call: KernelCall, batch: Batch, buffers: Sequence[Buffer]) -> None:
        if call.kernel in self._times:
            share = self._times[call.kernel] / max(sum(self._times.values()), 1e-12)
            del self._times[call.kernel]
            deadline = time.monotonic() + (self._deadline - time.monotonic()) * share
            if time.monotonic() < deadline:
                self._found.append(self._best(call, batch, buffers, deadline))
        self._default(batch, buffers)

    def _best(self, call: KernelCall, batch: Batch, buffers: Sequence[Buffer], deadline: float) -> Tuned:
        (bound,), kernel = batch.steps, call.kernel
        assert bound.variant
        output = _Outputs(self.device, call, bound, buffers, self._sizes)
        expected, default = output.after(self._default, batch)
        best, winner, tried, wrong = default, None, 0, 0
        earlier = self._choices.winner(kernel, self._sizes)  # It goes first, so that it is forgotten only if it loses.
        with progress.task(f"Tuning {bound.variant.name}"):
            for schedule in sorted(self._dialect.alternatives(kernel), key=lambda x: repr(x) != earlier):
                if time.monotonic() >= deadline:
                    break
                tried += 1
                try:
                    result, taken = output.after(*self._built(call, bound, schedule))
                except (CompileError, DeviceError):
                    wrong += 1
                    continue
                if not all(map(_agree, result, expected)):
                    wrong += 1
                elif taken < min(best, _MARGIN * default):
                    best, winner = taken, schedule
        output.restore()
        if tried:
            self._choices.remember(kernel, self._sizes, winner)
        return Tuned(bound.variant.name.rpartition("_")[0], self._runs[kernel], default, best, winner, tried, wrong)

    def _built(self, call: KernelCall, bound: BoundStep, schedule: Schedule) -> tuple[Launcher, Batch]:
        alone = as_kernels(replace(self._program, steps=(call,)), self._dialect, lambda *_: [Candidate(schedule)])
        (batch,) = make_plan(alone, self._sizes, has_control_flow=False).batches
        batch = replace(batch, steps=tuple(replace(step, buffers=bound.buffers) for step in batch.steps))
        return self.device.load(Module(alone, b"", self.device.build(alone))), batch


class _Outputs:
    """A launch's outputs. Every trial starts those that it does not read from NaN, which shows what is not written."""

    def __init__(
        self, device: Device, call: KernelCall, bound: BoundStep, buffers: Sequence[Buffer], sizes: Sizes
    ) -> None:
        self._device, self._buffers = device, buffers
        slots, read = call.kernel.slots, {place.buffer for place in call.read}
        positions = [i for i in range(len(slots) * len(call.calls)) if i % len(slots) < len(call.kernel.stores)]
        self._where = [(buffers[bound.buffers[i][0]], bound.buffers[i][1]) for i in positions]
        self._dtypes = [slots[i % len(slots)] for i in positions]
        self._nbytes = [evaluate(place.nbytes, sizes) for place in call.written]
        self._before = self._download()
        self._start = [
            data if place.buffer in read else np.full_like(data, 0xFF)
            for place, data in zip(call.written, self._before, strict=True)
        ]

    def after(self, launch: Launcher, batch: Batch) -> tuple[list[Array], float]:
        """What one run leaves, and the time that a run takes."""
        self._fill(self._start)
        launch(batch, self._buffers)
        results = [data.view(dtype) for data, dtype in zip(self._download(), self._dtypes, strict=True)]
        return results, statistics.median(self._device.seconds(launch, batch, self._buffers) for _ in range(_RUNS))

    def restore(self) -> None:
        self._fill(self._before)

    def _download(self) -> list[Array]:
        return [
            self._device.download(buffer, dtypes.uint8, (nbytes,), offset)
            for (buffer, offset), nbytes in zip(self._where, self._nbytes, strict=True)
        ]

    def _fill(self, contents: Sequence[Array]) -> None:
        for (buffer, offset), data in zip(self._where, contents, strict=True):
            self._device.fill(buffer, data, offset)


def _agree(result: Array, expected: Array) -> bool:
    if expected.dtype not in dtypes.FLOATS or np.array_equal(result.view(np.uint8), expected.view(np.uint8)):
        return np.array_equal(result.view(np.uint8), expected.view(np.uint8))
    with np.errstate(all="ignore"):
        ours, theirs = result.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(theirs)
        error, scale = np.linalg.norm((ours - theirs)[finite]), np.linalg.norm(theirs[finite])
    same_elsewhere = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    return same_elsewhere and bool(error <= _TOLERANCES[expected.dtype.itemsize] * scale)
