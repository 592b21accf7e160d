"""Tries other schedules for each kernel of a program, on the very data that the kernel meets in a run."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandem.backends.gpu.module import Candidate, Dialect, Module, as_kernels
from tandem.backends.gpu.plan import Batch, Bound, make_plan
from tandem.backends.gpu.runtime import Buffer, Device, DeviceProgram, Launcher
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.backends.gpu.tile import Schedule
from tandem.backends.protocol import Stored
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.steps import KernelCall, walk
from tandem.compiler.ir.symbolic import evaluate
from tandem.compiler.pipeline import Program
from tandem.errors import CompileError, DeviceError
from tandem.support import progress

_RUNS, _MARGIN = 5, 0.97
"""Of each candidate, and the share of the default's time that it must come under."""
_TOLERANCES = {1: 1e-1, 2: 1e-2, 4: 1e-4, 8: 1e-10}
"""Relative L2, by the size of a float."""


@dataclass(frozen=True)
class Tuned:
    name: str
    runs: int
    default: float
    best: float
    """Seconds for one run."""
    winner: Schedule | None
    """None if it is the default."""
    tried: int
    wrong: int
    """Candidates that did not build, or gave another result."""


def tune(
    device: Device,
    program: Program,
    inputs: Sequence[Stored],
    sizes: Sizes,
    seconds: float,
    dialect: Dialect | None = None,
) -> list[Tuned]:
    """One run finds the time of each kernel. In a second, each has that share of the seconds that are left."""
    return _Tuner(device, dialect or device.dialect, program, sizes, time.monotonic() + seconds).tuned(inputs)


class _Tuner(DeviceProgram):
    def __init__(self, device: Device, dialect: Dialect, program: Program, sizes: Sizes, deadline: float) -> None:
        self._dialect, manifest = dialect, as_kernels(program, dialect)
        with device.active():
            module = Module(manifest, program.weights, device.build(manifest))
        super().__init__(device, module)
        pairs = zip(walk(manifest.launches), walk(program.steps), strict=True)
        self._calls = {id(launch): call for launch, call in pairs if isinstance(call, KernelCall)}
        self._program, self._sizes, self._deadline, self._default = program, sizes, deadline, self.launch
        self.steers, self._choices = False, ScheduleOverrides(dialect, device.description)
        self._runs, self._times, self._found = Counter[Kernel](), dict[Kernel, float](), list[Tuned]()

    def tuned(self, inputs: Sequence[Stored]) -> list[Tuned]:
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
        output = _Output(self.device, call, bound, buffers, self._sizes)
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
                if not _agree(result, expected):
                    wrong += 1
                elif taken < min(best, _MARGIN * default):
                    best, winner = taken, schedule
        output.restore()
        if tried:
            self._choices.remember(kernel, self._sizes, winner)
        return Tuned(bound.variant.name.rpartition("_")[0], self._runs[kernel], default, best, winner, tried, wrong)

    def _built(self, call: KernelCall, bound: Bound, schedule: Schedule) -> tuple[Launcher, Batch]:
        alone = as_kernels(replace(self._program, steps=(call,)), self._dialect, lambda *_: [Candidate(schedule)])
        (batch,) = make_plan(alone, self._sizes, steers=False).batches
        batch = replace(batch, steps=tuple(replace(step, buffers=bound.buffers) for step in batch.steps))
        return self.device.load(Module(alone, b"", self.device.build(alone))), batch


class _Output:
    """A call's output. Unless the call reads it, every trial starts from NaN, which shows what is left unwritten."""

    def __init__(self, device: Device, call: KernelCall, bound: Bound, buffers: Sequence[Buffer], sizes: Sizes) -> None:
        (which, self._offset), self._dtype = bound.buffers[0], call.kernel.slots[0]
        self._device, self._buffers, self._buffer = device, buffers, buffers[which]
        self._before = device.download(
            self._buffer, dtypes.uint8, (evaluate(call.places[0].nbytes, sizes),), self._offset
        )
        reads = any(access.slot == 0 for access in call.kernel.loads)
        self._start = self._before if reads else np.full_like(self._before, 0xFF)

    def after(self, launch: Launcher, batch: Batch) -> tuple[Array, float]:
        """What one run leaves, and the time that a run takes."""
        self._device.fill(self._buffer, self._start, self._offset)
        launch(batch, self._buffers)
        result = self._device.download(self._buffer, dtypes.uint8, self._start.shape, self._offset).view(self._dtype)
        return result, statistics.median(self._device.seconds(launch, batch, self._buffers) for _ in range(_RUNS))

    def restore(self) -> None:
        self._device.fill(self._buffer, self._before, self._offset)


def _agree(result: Array, expected: Array) -> bool:
    if expected.dtype not in dtypes.FLOATS or np.array_equal(result.view(np.uint8), expected.view(np.uint8)):
        return np.array_equal(result.view(np.uint8), expected.view(np.uint8))
    with np.errstate(all="ignore"):
        ours, theirs = result.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(theirs)
        error, scale = np.linalg.norm((ours - theirs)[finite]), np.linalg.norm(theirs[finite])
    same_elsewhere = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    return same_elsewhere and bool(error <= _TOLERANCES[expected.dtype.itemsize] * scale)
