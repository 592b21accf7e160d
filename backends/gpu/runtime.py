"""The runtime that CUDA and OpenCL share: it compiles a graph, holds the device buffers, and launches the kernels."""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import starmap
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tandem.backends.cache import cached
from tandem.backends.gpu.allocations import split_space
from tandem.backends.gpu.dialect import Dialect
from tandem.backends.gpu.module import Launch, Manifest, Megakernel, Module, generate
from tandem.backends.gpu.plan import FAULT, NO_FAULT, STATE_WORDS, Batch, BoundStep, Plan, make_plan, raise_fault
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.backends.protocol import NO_HOST, AnyArray, DeviceArray, Donation, Host, Options, Stats, to_host
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.steps import Fail, HostTransfer, MemorySpace, Message, Switch, Wait, While, walk
from tandem.errors import DeviceError, RunError, host_memory
from tandem.profiles.parts import Roof
from tandem.support import progress
from tandem.support.finalizer import Finalizer

Buffer: TypeAlias = Any
"""The driver's handle to an allocation. Dropping it frees the memory once the queue has passed its last use."""
Launcher: TypeAlias = Callable[[Batch, Sequence[Buffer]], None]
"""Launches a batch of steps, given all the buffers of a call."""
MegakernelStarter: TypeAlias = Callable[[BoundStep, Sequence[Buffer], int, Sizes, Host], None]
"""Starts a megakernel at one of its basic blocks. It locks the device only while it needs it."""
ArrayType: TypeAlias = tuple[DType, tuple[int, ...]]
"""The dtype and the shape of an array."""
Allocator: TypeAlias = Callable[[Sequence[ArrayType]], list["DeviceBuffer"]]
Compiled = TypeVar("Compiled", bound="DeviceProgram")

_COUNTED_BYTES = 2 << 20
"""The least size of a buffer whose owners are counted. The compiler donates no smaller one."""
_QUEUED_STEPS = 32
"""The host waits for the device after this many steps of a counted loop, so that the queue stays short."""


class Device(ABC):
    """The `Backend` of a GPU.

    A subclass supplies the driver's calls. Work is queued in order, and only a read waits for it.
    """

    name: str
    description: str
    dialect: Dialect
    can_profile = has_device_arrays = True
    has_control_flow = False
    """Whether branches, loops and checks run on the device. Otherwise the host reads their conditions back."""
    hertz = 0.0
    """The frequency of the clock that kernels can read, or 0 if there is none."""

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Locks the device for one thread, and turns the driver's errors into DeviceError.

        The methods below are called inside it, unless they say otherwise.
        """

    @abstractmethod
    def build(self, manifest: Manifest) -> tuple[bytes, ...]:
        """Compiles a module's source into binaries for the cache."""

    @abstractmethod
    def load(self, module: Module) -> Launcher:
        """Loads a module of separate kernels."""

    def load_megakernel(self, module: Module) -> MegakernelStarter:
        """Loads a module that is one megakernel."""
        raise DeviceError(f"{self.name} cannot run a megakernel")

    def finish(self, fault: Buffer) -> None:  # noqa: B027
        """Waits, outside `active`, for a batch that may never end, and stops it if the wait is interrupted."""

    def seconds(self, launch: Launcher, batch: Batch, buffers: Sequence[Buffer]) -> float:
        """Launches a batch of one kernel, and returns its time on the device."""
        raise DeviceError(f"{self.name} cannot time a kernel")

    def roof(self, dtype: DType) -> Roof:
        """Returns the device's roofline for matmuls of this type."""
        raise DeviceError(f"{self.name} has no roofline")

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, data: Array, offset: int = 0) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, data: Array, offset: int = 0) -> None: ...

    @contextmanager
    def reading(self, buffer: Buffer, data: Array) -> Iterator[None]:
        """Reads a buffer as it is before the work that the `with` block queues. It is called outside `active`."""
        with self.active():
            self.read(buffer, data.view(np.uint8))
        yield

    def pack(self, buffer: Buffer, offset: int, size: int) -> AnyArray:
        """Copies some bytes of a buffer into a message for another device of a mesh, outside `active`."""
        with self.active():
            return self.download(buffer, dtypes.uint8, (size,), offset)

    def unpack(self, payload: AnyArray, buffer: Buffer, offset: int) -> None:
        """Copies a message from another device of a mesh into a buffer, outside `active`."""
        array = to_host(payload)
        with self.active():
            self.fill(buffer, array, offset)

    def compile(self, graph: Graph, options: Options, *, profile: bool = False) -> "DeviceProgram":
        if profile:
            from tandem.backends.gpu.profiling import compile_timed  # It subclasses this module's DeviceProgram.

            return compile_timed(self, graph, options)
        return self.compile_within_limits(options, partial(self._compile, graph, options))

    def compile_within_limits(self, options: Options, compile_with: Callable[[Dialect], Compiled]) -> Compiled:
        """Compiles with this device's dialect.

        A subclass may try again with lower limits if the driver refuses a kernel.
        """
        return compile_with(self.dialect.under(options))

    def _compile(self, graph: Graph, options: Options, dialect: Dialect) -> "DeviceProgram":
        """Compiles through the disk cache, unless the user's schedule function, which has no key, rules that out."""
        overrides = ScheduleOverrides(dialect, self.description, options.schedules)

        def build() -> Module:
            with progress.task(f"Compiling for {self.name}"), self.active():
                manifest, weights = generate(graph, dialect, options.precision, options.mode, overrides)
                if options.schedules:  # A handwritten kernel may read its inputs in any order.
                    manifest = replace(manifest, donations=())
                return Module(manifest, weights, self.build(manifest))

        key = (graph.fingerprint, self.description, dialect, options.precision, options.mode, overrides.winners)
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
    """One owner's handle to a reference-counted array on a GPU. Dropping the handle ends that ownership.

    An array too small to be donated is not counted, so that it costs a call nothing. Its owners share one handle.
    """

    def __init__(
        self, device: Device, buffer: Buffer, dtype: DType, shape: tuple[int, ...], owners: list[None] | None = None
    ) -> None:
        self.device, self.buffer, self.dtype, self.shape = device, buffer, dtype, shape
        if owners is None and dtype.itemsize * math.prod(shape) >= _COUNTED_BYTES:
            owners = []
        self._owners = owners
        """The count, as one item for each handle. Unlike `+=`, a list's `append` and `pop` are atomic."""
        if owners is not None:
            owners.append(None)
            self._release = Finalizer(owners.pop)

    def numpy(self) -> Array:
        with self.device.active():
            return self.device.download(self.buffer, self.dtype, self.shape)

    def share(self) -> "DeviceBuffer":
        if self._owners is None:
            return self
        return DeviceBuffer(self.device, self.buffer, self.dtype, self.shape, self._owners)

    @property
    def is_shared(self) -> bool:
        return self._owners is None or len(self._owners) > 1

    @property
    def identity(self) -> int:
        return id(self if self._owners is None else self._owners)


class DeviceProgram:
    """The `Executable` of a GPU: a loaded module, with its weights and its arena."""

    def __init__(self, device: Device, module: Module, state_words: int = STATE_WORDS) -> None:
        self.device, self.manifest, self.signature = device, module.manifest, module.manifest.signature
        self.plan = lru_cache(maxsize=256)(self._plan)
        self.may_fault = any(function.checks_indices for function in self.manifest.functions) or any(
            isinstance(step, Fail) for step in walk(self.manifest.launches)
        )
        self.has_control_flow, self._lock = device.has_control_flow, threading.RLock()
        self.new_outputs: Allocator = lambda types: list(starmap(device.empty, types))
        """Allocates a call's outputs, as the last step before the launches. PyTorch's allocator can replace it."""
        self.weight_bytes, self.donations = len(module.weights), frozenset(module.manifest.donations)
        self._largest = device.dialect.largest_buffer
        self._weight_parts = split_space(
            self.manifest.launches, MemorySpace.WEIGHTS, self.weight_bytes, self._largest, int
        )
        self._weights: bytes | list[Buffer] = module.weights
        """The weights move to the device at the first run, when the graph that held them has been freed."""
        with device.active():
            if self.manifest.megakernel:
                self.start = device.load_megakernel(module)
            else:
                self.launch = device.load(module)
            self.state = device.upload(np.zeros(state_words, np.int64))
        self._arena: dict[int, DeviceBuffer] = {}

    def run(
        self, inputs: Sequence[AnyArray], sizes: Sizes, host: Host = NO_HOST, donate: Collection[Donation] = ()
    ) -> tuple[list[AnyArray], Stats]:
        device, plan = self.device, self.plan(tuple(sizes[dim] for dim in self.signature.dims))
        with self._lock:
            with device.active():
                (weights, *more_weights), (arena, *more_arena) = self.weight_buffers(), self._arena_buffers(plan)
                given = [self._on_device(array) for array in inputs]
                outputs = self._outputs(plan, {output: given[i] for output, i in donate})
            ports = [x.buffer for x in (*given, *outputs)]
            run = _Execution(self, [weights, arena, self.state, *ports, *more_weights, *more_arena], plan, host)
            try:
                run.batches(plan.batches)
                run.check(meanwhile=plan.tail)
                run.batches(plan.donating)
            except BaseException:
                with device.active():
                    device.fill(self.state, NO_FAULT)
                raise
        return list(outputs), replace(plan.stats, launches=run.launches)

    def weight_buffers(self) -> list[Buffer]:
        if isinstance(self._weights, bytes):
            data = np.frombuffer(self._weights, np.uint8)
            self._weights = [self.device.upload(data[part.start : part.stop]) for part in self._weight_parts]
        return self._weights

    def _arena_buffers(self, plan: Plan) -> list[Buffer]:
        """Returns the arena's buffers, which are kept between calls and only grow."""
        for i, part in enumerate(plan.arena):
            if i not in self._arena or self._arena[i].shape[0] < len(part):
                self._arena.pop(i, None)  # Its memory may be needed for the larger one.
                self._arena[i] = self.device.empty(dtypes.uint8, (len(part),))
        return [self._arena[i].buffer for i in range(len(plan.arena))]

    def _on_device(self, array: AnyArray) -> DeviceBuffer:
        if isinstance(array, DeviceBuffer) and array.device is self.device:
            return array
        return DeviceBuffer(self.device, self.device.upload(to_host(array)), array.dtype, array.shape)

    def _outputs(self, plan: Plan, donated: Mapping[int, DeviceBuffer]) -> list[DeviceBuffer]:
        """Returns the buffer of each output, which is the donated one or else a new one."""
        types = [(port.dtype, shape) for port, shape in zip(self.signature.outputs, plan.output_shapes, strict=True)]
        fresh = iter(self.new_outputs([kind for i, kind in enumerate(types) if i not in donated]))
        return [donated[i].share() if i in donated else next(fresh) for i in range(len(types))]

    def _plan(self, values: tuple[int, ...]) -> Plan:
        sizes: Sizes = dict(zip(self.signature.dims, values, strict=True))
        return make_plan(
            self.manifest,
            sizes,
            has_control_flow=self.has_control_flow,
            weights=self._weight_parts,
            largest=self._largest,
        )


class _Execution:
    """The host's work in one call. It locks the device only while using it, so that a feeder or a receiver can too."""

    def __init__(self, program: DeviceProgram, buffers: Sequence[Buffer], plan: Plan, host: Host) -> None:
        self.program, self.device, self.buffers, self.plan, self.host = program, program.device, buffers, plan, host
        self.launches = 0
        self._receives: deque[tuple[tuple[int, int], Callable[[], AnyArray]]] = deque()

    def batches(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            if batch.on_device:
                with self.device.active():
                    self.program.launch(batch, self.buffers)
                self.launches += batch.launches
                if batch.loops:
                    self.device.finish(self.buffers[FAULT])
            else:
                self._run_on_host(*batch.steps)

    def check(self, meanwhile: Sequence[Batch] = ()) -> None:
        """Raises the error that a kernel has recorded, if any.

        The batches in `meanwhile` are queued before the wait.
        """
        if not self.program.may_fault:
            return self.batches(meanwhile)
        with self.device.reading(self.buffers[FAULT], fault := NO_FAULT.copy()):
            self.batches(meanwhile)
        return raise_fault(fault.tolist(), self.plan.messages)

    def _run_on_host(self, bound: BoundStep) -> None:
        match step := bound.step:
            case Megakernel():
                self._run_megakernel(bound, step)
            case While() if bound.number >= 0:
                for iteration in range(1, bound.number + 1):
                    self.batches(bound.bodies[0])
                    if iteration % _QUEUED_STEPS == 0:
                        self._read_scalar(bound)
            case While():
                while self._read_scalar(bound) > 0:
                    self.batches(bound.bodies[0])
            case Switch():
                self.batches(bound.bodies[self._read_scalar(bound)])
            case Fail(_, message) if self._read_scalar(bound):
                raise RunError(message)
            case HostTransfer(feeds=True):
                for (which, offset), array in zip(bound.buffers, self.host.infeed(step.channel), strict=True):
                    with self.device.active():
                        self.device.fill(self.buffers[which], array, offset)
            case HostTransfer():
                self.check()
                items = zip(bound.buffers, step.ports, strict=True)
                arrays = [self._read(where, port.dtype, port.shape_at(self.plan.sizes)) for where, port in items]
                self.host.outfeed(step.channel, arrays)
            case Message(sends=True):
                ((which, offset),) = bound.buffers
                self.host.send(step.link, self.device.pack(self.buffers[which], offset, bound.number))
            case Message():
                self._receives.append((bound.buffers[0], self.host.expect(step.link, bound.number)))
            case Wait():
                while len(self._receives) > step.receives:
                    (which, offset), arrival = self._receives.popleft()
                    self.device.unpack(arrival(), self.buffers[which], offset)
            case _:
                assert not isinstance(step, Launch)

    def _run_megakernel(self, bound: BoundStep, step: Megakernel) -> None:
        """Launches a megakernel, and again each time it pauses for a host transfer or to let the host stop it."""
        resume_at = 0
        while resume_at >= 0:
            self.program.start(bound, self.buffers, resume_at, self.plan.sizes, self.host)
            self.launches += 1
            if not (step.loops or step.transfers):
                return
            *fault, resume_at, transfer = self._read((FAULT, 0), NO_FAULT.dtype, (len(NO_FAULT) + 2,)).tolist()
            self.host.poll()
            raise_fault(fault, self.plan.messages)
            if transfer >= 0:
                self._run_on_host(*bound.bodies[0][transfer].steps)

    def _read_scalar(self, bound: BoundStep) -> int:
        """Waits for the device, and reads the condition of a branch, a loop or a check."""
        self.check()
        return int(self._read(bound.buffers[0], dtypes.int32, ()))

    def _read(self, where: tuple[int, int], dtype: DType, shape: tuple[int, ...]) -> Array:
        with self.device.active():
            return self.device.download(self.buffers[where[0]], dtype, shape, where[1])
