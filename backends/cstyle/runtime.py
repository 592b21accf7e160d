"""Runs a module on a device that has buffers and a queue of kernel launches."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tandem import progress
from tandem.backends.cache import cached
from tandem.backends.cstyle.module import Dialect, Manifest, Module, Variant, generate
from tandem.backends.protocol import DeviceArray, Options, Stats, Stored, to_host
from tandem.compiler.dtypes import Array, DType
from tandem.compiler.graph import Graph
from tandem.compiler.program import Space
from tandem.compiler.signature import Sizes
from tandem.compiler.symbolic import evaluate
from tandem.errors import DeviceError, IndexRangeError

Buffer: TypeAlias = Any
"""The driver's own handle. Dropping it frees the memory, once the queue has passed its last use."""


@dataclass(frozen=True)
class Step:
    """A launch at known sizes."""

    variant: Variant
    tiles: int
    buffers: tuple[tuple[int, int], ...]
    """For each argument, which of the call's buffers it lies in, and at what byte."""
    dims: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    stats: Stats


Launcher: TypeAlias = Callable[[Plan, Sequence[Buffer]], None]


class Device(ABC):
    """A backend, given a driver. Work is queued in order, and only `download` waits for it."""

    name: str
    description: str
    dialect: Dialect

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """The methods below are called inside this. It turns the driver's errors into DeviceError."""

    @abstractmethod
    def build(self, manifest: Manifest) -> tuple[bytes, ...]: ...

    @abstractmethod
    def load(self, module: Module) -> Launcher: ...

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, data: Array) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, data: Array) -> None: ...

    def compile(self, graph: Graph, options: Options) -> "DeviceProgram":
        def build() -> Module:
            with progress.task(f"Compiling for {self.name}"), self.active():
                manifest, weights = generate(graph, self.dialect, options.precision)
                return Module(manifest, weights, self.build(manifest))

        key = (graph.fingerprint, self.description, self.dialect, options.precision)
        return DeviceProgram(self, cached(Module, key, build))

    def place(self, array: Array) -> "Resident":
        with self.active():
            return Resident(self, self.upload(array), array.dtype, array.shape)

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(max(array.nbytes, 1))
        if array.size:
            self.write(buffer, array.reshape(-1).view(np.uint8))
        return buffer

    def download(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Array:
        array = np.empty(shape, dtype)
        if array.size:
            self.read(buffer, array.reshape(-1).view(np.uint8))
        return array


class Resident(DeviceArray):
    def __init__(self, owner: Device, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> None:
        self.owner, self.buffer, self.dtype, self.shape = owner, buffer, dtype, shape

    def numpy(self) -> Array:
        with self.owner.active():
            return self.owner.download(self.buffer, self.dtype, self.shape)


_WEIGHTS, _ARENA, _FAULT, _FIRST_INPUT = range(4)
_NO_FAULT = np.zeros(3, np.int64)
"""A flag, an index and its limit."""


class DeviceProgram:
    def __init__(self, device: Device, module: Module) -> None:
        self.device, self.manifest, self.signature = device, module.manifest, module.manifest.signature
        self.plan = lru_cache(maxsize=256)(self._plan)
        self._checks_indices = any(function.checks_indices for function in self.manifest.functions)
        self._lock = threading.Lock()
        with device.active():
            self._launch = device.load(module)
            self._weights = device.upload(np.frombuffer(module.weights, np.uint8))
            self._fault = device.upload(_NO_FAULT)
            self._arena, self._arena_bytes = device.allocate(1), 1

    def run(self, inputs: Sequence[Stored], sizes: Sizes) -> tuple[list[Stored], Stats]:
        device, plan = self.device, self.plan(tuple(sizes[dim] for dim in self.signature.dims))
        with self._lock, device.active():
            if plan.stats.arena_bytes > self._arena_bytes:
                self._arena, self._arena_bytes = device.allocate(plan.stats.arena_bytes), plan.stats.arena_bytes
            given = [self._buffer(array) for array in inputs]
            outputs = [
                Resident(device, device.allocate(max(port.dtype.itemsize * math.prod(shape), 1)), port.dtype, shape)
                for port, shape in zip(self.signature.outputs, plan.output_shapes, strict=True)
            ]
            self._launch(plan, [self._weights, self._arena, self._fault, *given, *(out.buffer for out in outputs)])
            if self._checks_indices:
                faulted, index, limit = device.download(self._fault, _NO_FAULT.dtype, _NO_FAULT.shape)
                if faulted:
                    device.write(self._fault, _NO_FAULT.view(np.uint8))
                    raise IndexRangeError(index, limit)
        return list(outputs), plan.stats

    def _buffer(self, array: Stored) -> Buffer:
        if isinstance(array, Resident) and array.owner is self.device:
            return array.buffer
        return self.device.upload(to_host(array))

    def _plan(self, values: tuple[int, ...]) -> Plan:
        manifest, signature = self.manifest, self.signature
        sizes: Sizes = dict(zip(signature.dims, values, strict=True))
        known = lru_cache(maxsize=None)(lambda size: evaluate(size, sizes))
        firsts = {
            Space.WEIGHTS: _WEIGHTS,
            Space.ARENA: _ARENA,
            Space.INPUT: _FIRST_INPUT,
            Space.OUTPUT: _FIRST_INPUT + len(signature.inputs),
        }
        steps = []
        for launch in manifest.launches:
            function = manifest.functions[launch.function]
            variant = min(function.variants, key=lambda variant: known(variant.cost))
            buffers = [(firsts[place.space] + place.index, known(place.offset)) for place in launch.places]
            buffers += [(_FAULT, 0)] * function.checks_indices
            if (tiles := known(variant.tiles)) >= 2**31:
                raise DeviceError(f"kernel {variant.name} needs {tiles} tiles, more than one launch can have")
            if tiles:
                steps.append(Step(variant, tiles, tuple(buffers), tuple(sizes[dim] for dim in function.dims)))
        stats = Stats(0, len(steps), known(manifest.costs.arena), manifest.costs.live_bytes(sizes))
        return Plan(tuple(steps), tuple(port.shape_at(sizes) for port in signature.outputs), stats)
