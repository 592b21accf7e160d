"""Compiles for a device that has buffers and a queue of kernel launches, and runs the module there."""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import starmap
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tandem.backends.cache import cached
from tandem.backends.gpu.allocations import split_space
from tandem.backends.gpu.module import Dialect, Launch, Manifest, Megakernel, Module, generate
from tandem.backends.gpu.plan import FAULT, NO_FAULT, STATE_WORDS, Batch, Bound, Plan, make_plan
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.backends.protocol import NO_HOST, DeviceArray, Host, Options, Stats, Stored, to_host
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.steps import Fail, HostTransfer, MemorySpace, Message, Switch, Wait, While, walk
from tandem.errors import DeviceError, IndexRangeError, RunError, host_memory
from tandem.profiles.parts import Roof
from tandem.support import progress

Buffer: TypeAlias = Any
"""The driver's own handle. Dropping it frees the memory, once the queue has passed its last use."""
Launcher: TypeAlias = Callable[[Batch, Sequence[Buffer]], None]
Starter: TypeAlias = Callable[[Bound, Sequence[Buffer], int, Sizes, Host], None]
"""Starts a single kernel at a segment. It takes the device only while it needs it."""
Kind: TypeAlias = tuple[DType, tuple[int, ...]]
"""An array's dtype and shape."""
Compiled = TypeVar("Compiled", bound="DeviceProgram")

_QUEUED_STEPS = 32
"""The host waits for the device after this many steps of a counted loop, so that the queue stays short."""


class Device(ABC):
    """A backend, given a driver. Work is queued in order, and only `download` waits for it."""

    name: str
    description: str
    dialect: Dialect
    steers = False
    """Whether its launcher runs branches, loops and checks. Otherwise the host reads their words."""
    hertz = 0.0
    """Of the clock that its kernels can read, if there is one."""

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """The methods below are called inside this, by one thread at a time. A driver's error becomes DeviceError."""

    @abstractmethod
    def build(self, manifest: Manifest) -> tuple[bytes, ...]: ...

    @abstractmethod
    def load(self, module: Module) -> Launcher: ...

    def load_single(self, module: Module) -> Starter:
        raise DeviceError(f"{self.name} cannot run a single kernel")

    def finish(self, fault: Buffer) -> None:  # noqa: B027
        """Waits for a batch that may never end, and stops it if the wait is interrupted. Called outside `active`."""

    def seconds(self, launch: Launcher, batch: Batch, buffers: Sequence[Buffer]) -> float:
        """Launches a batch of one kernel, and gives its time on the device."""
        raise DeviceError(f"{self.name} cannot time a kernel")

    def roof(self, dtype: DType) -> Roof:
        """For products of this type."""
        raise DeviceError(f"{self.name} has no roofline")

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, data: Array, offset: int = 0) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, data: Array, offset: int = 0) -> None: ...

    @contextmanager
    def reading(self, buffer: Buffer, data: Array) -> Iterator[None]:
        """Reads what the buffer holds before the work that is queued inside. Called outside `active`."""
        with self.active():
            self.read(buffer, data.view(np.uint8))
        yield

    def pack(self, buffer: Buffer, offset: int, size: int) -> Stored:
        """A copy of some bytes, for another device of a mesh. This and the next are called outside `active`."""
        with self.active():
            return self.download(buffer, dtypes.uint8, (size,), offset)

    def unpack(self, parcel: Stored, buffer: Buffer, offset: int) -> None:
        array = to_host(parcel)
        with self.active():
            self.fill(buffer, array, offset)

    def compile(self, graph: Graph, options: Options) -> "DeviceProgram":
        return self.fitting(options, partial(self._compile, graph, options))

    def fitting(self, options: Options, compile_with: Callable[[Dialect], Compiled]) -> Compiled:
        """Compiles with this device's dialect. A driver that limits each built kernel may have it compile again."""
        return compile_with(self.dialect.under(options))

    def _compile(self, graph: Graph, options: Options, dialect: Dialect) -> "DeviceProgram":
        """A function that gives schedules cannot be part of a key, so with one nothing is cached."""
        choices = ScheduleOverrides(dialect, self.description, options.schedules)

        def build() -> Module:
            with progress.task(f"Compiling for {self.name}"), self.active():
                manifest, weights = generate(graph, dialect, options.precision, options.mode, choices)
                manifest = (
                    replace(manifest, donations=()) if options.schedules else manifest
                )  # A tile may be handwritten.
                return Module(manifest, weights, self.build(manifest))

        key = (graph.fingerprint, self.description, dialect, options.precision, options.mode, choices.winners)
        return DeviceProgram(self, build() if options.schedules else cached(Module, key, build))

    def place(self, array: Array) -> "DeviceBuffer":
        with self.active():
            return DeviceBuffer(self, self.upload(array), array.dtype, array.shape)

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> "DeviceBuffer":
        return DeviceBuffer(self, self.allocate(max(dtype.itemsize * math.prod(shape), 1)), dtype, shape)

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(max(array.nbytes, 1))
        self.fill(buffer, array)
        return buffer

    def fill(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        if array.size:
            self.write(buffer, array.reshape(-1).view(np.uint8), offset)

    def download(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...], offset: int = 0) -> Array:
        with host_memory():
            array = np.empty(shape, dtype)
        if array.size:
            self.read(buffer, array.reshape(-1).view(np.uint8), offset)
        return array


class DeviceBuffer(DeviceArray):
    def __init__(self, owner: Device, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> None:
        self.owner, self.buffer, self.dtype, self.shape = owner, buffer, dtype, shape

    def numpy(self) -> Array:
        with self.owner.active():
            return self.owner.download(self.buffer, self.dtype, self.shape)


class Donation(DeviceBuffer):
    """An input that its owner gives up, for one of the program's `heirs` to be written over."""

    def __init__(self, array: DeviceBuffer, heir: int) -> None:
        super().__init__(array.owner, array.buffer, array.dtype, array.shape)
        self.array, self.heir = array, heir


class DeviceProgram:
    def __init__(self, device: Device, module: Module, state_words: int = STATE_WORDS) -> None:
        self.device, self.manifest, self.signature = device, module.manifest, module.manifest.signature
        self.plan = lru_cache(maxsize=256)(self._plan)
        self.may_fault = any(function.checks_indices for function in self.manifest.functions) or any(
            isinstance(step, Fail) for step in walk(self.manifest.launches)
        )
        self.steers, self._lock = device.steers, threading.RLock()
        self.new_outputs: Callable[[Sequence[Kind]], list[DeviceBuffer]] = lambda kinds: list(
            starmap(device.empty, kinds)
        )
        """Allocates a call's outputs. It is the last thing to happen before the launches."""
        self.weight_bytes, self.donations = len(module.weights), frozenset(module.manifest.donations)
        self._largest = device.dialect.largest_buffer
        self._weight_parts = split_space(
            self.manifest.launches, MemorySpace.WEIGHTS, self.weight_bytes, self._largest, int
        )
        self._weights: bytes | list[Buffer] = module.weights
        """They move to the device at the first run, when the graph that they came from is no longer in memory."""
        with device.active():
            if self.manifest.single:
                self.start = device.load_single(module)
            else:
                self.launch = device.load(module)
            self.state = device.upload(np.zeros(state_words, np.int64))
        self._arena: dict[int, DeviceBuffer] = {}

    def run(self, inputs: Sequence[Stored], sizes: Sizes, host: Host = NO_HOST) -> tuple[list[Stored], Stats]:
        device, plan = self.device, self.plan(tuple(sizes[dim] for dim in self.signature.dims))
        with self._lock:
            with device.active():
                (weights, *more_weights), (arena, *more_arena) = self._weight_buffers(), self._arena_buffers(plan)
                given = [self._buffer(array) for array in inputs]
                left = {x.heir: x.array for x in inputs if type(x) is Donation and x.owner is device}
                wanted = enumerate(zip(self.signature.outputs, plan.output_shapes, strict=True))
                fresh = iter(self.new_outputs([(port.dtype, shape) for i, (port, shape) in wanted if i not in left]))
                outputs = [left.get(i) or next(fresh) for i in range(len(plan.output_shapes))]
            ports = [*given, *(x.buffer for x in outputs)]
            run = _Run(self, [weights, arena, self.state, *ports, *more_weights, *more_arena], plan, host)
            try:
                run.batches(plan.batches)
                run.check(meanwhile=plan.tail)
                run.batches(plan.overwriting)
            except BaseException:
                with device.active():
                    device.fill(self.state, NO_FAULT)
                raise
        return list(outputs), replace(plan.stats, launches=run.launches)

    def _weight_buffers(self) -> list[Buffer]:
        if isinstance(self._weights, bytes):
            data = np.frombuffer(self._weights, np.uint8)
            self._weights = [self.device.upload(data[part.start : part.stop]) for part in self._weight_parts]
        return self._weights

    def _arena_buffers(self, plan: Plan) -> list[Buffer]:
        """They are kept between calls, and only grow."""
        for i, part in enumerate(plan.arena):
            if i not in self._arena or self._arena[i].shape[0] < len(part):
                self._arena.pop(i, None)  # Its memory may be needed for the larger one.
                self._arena[i] = self.device.empty(dtypes.uint8, (len(part),))
        return [self._arena[i].buffer for i in range(len(plan.arena))]

    def _buffer(self, array: Stored) -> Buffer:
        if isinstance(array, DeviceBuffer) and array.owner is self.device:
            return array.buffer
        return self.device.upload(to_host(array))

    def _plan(self, values: tuple[int, ...]) -> Plan:
        sizes: Sizes = dict(zip(self.signature.dims, values, strict=True))
        return make_plan(self.manifest, sizes, steers=self.steers, weights=self._weight_parts, largest=self._largest)


class _Run:
    """The host's part in one call. It holds the device only while it uses it, so a feeder or a receiver may too."""

    def __init__(self, program: DeviceProgram, buffers: Sequence[Buffer], plan: Plan, host: Host) -> None:
        self.program, self.device, self.buffers, self.plan, self.host = program, program.device, buffers, plan, host
        self.launches = 0
        self._coming: deque[tuple[tuple[int, int], Callable[[], Stored]]] = deque()

    def batches(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            if batch.on_device:
                with self.device.active():
                    self.program.launch(batch, self.buffers)
                self.launches += batch.launches
                if batch.loops:
                    self.device.finish(self.buffers[FAULT])
            else:
                self._attend(*batch.steps)

    def check(self, meanwhile: Sequence[Batch] = ()) -> None:
        """Raises the error that a kernel left, if one did."""
        if not self.program.may_fault:
            return self.batches(meanwhile)
        with self.device.reading(self.buffers[FAULT], fault := NO_FAULT.copy()):
            self.batches(meanwhile)
        return self._raise(fault.tolist())

    def _raise(self, fault: Sequence[int]) -> None:
        match fault:
            case [1, index, limit]:
                raise IndexRangeError(index, limit)
            case [2, number, _]:
                raise RunError(self.plan.messages[number])

    def _attend(self, bound: Bound) -> None:
        match step := bound.step:
            case Megakernel():
                self._single(bound, step)
            case While() if bound.number >= 0:
                for turn in range(1, bound.number + 1):
                    self.batches(bound.bodies[0])
                    if turn % _QUEUED_STEPS == 0:
                        self._word(bound)
            case While():
                while self._word(bound) > 0:
                    self.batches(bound.bodies[0])
            case Switch():
                self.batches(bound.bodies[self._word(bound)])
            case Fail(_, message) if self._word(bound):
                raise RunError(message)
            case HostTransfer(feeds=True):
                for (which, offset), array in zip(bound.buffers, self.host.feed(step.channel), strict=True):
                    with self.device.active():
                        self.device.fill(self.buffers[which], array, offset)
            case HostTransfer():
                self.check()
                items = zip(bound.buffers, step.ports, strict=True)
                arrays = [self._read(where, port.dtype, port.shape_at(self.plan.sizes)) for where, port in items]
                self.host.receive(step.channel, arrays)
            case Message(sends=True):
                ((which, offset),) = bound.buffers
                self.host.send(step.link, self.device.pack(self.buffers[which], offset, bound.number))
            case Message():
                self._coming.append((bound.buffers[0], self.host.expect(step.link, bound.number)))
            case Wait():
                while len(self._coming) > step.receives:
                    (which, offset), arrival = self._coming.popleft()
                    self.device.unpack(arrival(), self.buffers[which], offset)
            case _:
                assert not isinstance(step, Launch)

    def _single(self, bound: Bound, step: Megakernel) -> None:
        """The kernel ends, or pauses: for an exchange, or to give the host a chance to stop."""
        segment = 0
        while segment >= 0:
            self.program.start(bound, self.buffers, segment, self.plan.sizes, self.host)
            self.launches += 1
            if not (step.loops or step.exchanges):
                return
            *fault, segment, exchange = self._read((FAULT, 0), NO_FAULT.dtype, (len(NO_FAULT) + 2,)).tolist()
            self.host.poll()
            self._raise(fault)
            if exchange >= 0:
                self._attend(*bound.bodies[0][exchange].steps)

    def _word(self, bound: Bound) -> int:
        self.check()
        return int(self._read(bound.buffers[0], dtypes.int32, ()))

    def _read(self, where: tuple[int, int], dtype: DType, shape: tuple[int, ...]) -> Array:
        with self.device.active():
            return self.device.download(self.buffers[where[0]], dtype, shape, where[1])
