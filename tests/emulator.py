"""A stand-in for an NVIDIA GPU without tensor cores, so that megakernels of many blocks are tested without one."""

import ctypes
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.megakernel import MegakernelLauncher
from tandem.backends.gpu.megakernel.machine import SyncScope
from tandem.backends.gpu.runtime import Device
from tandem.profiles.parts import Roof

PTX = {
    "cvt.f32.f16": "wide = bits_of<_Float16>(x);",
    "cvt.rn.f16.f32": "narrow = bits_of<fp16>((_Float16)x);",
    "red.release.gpu.global.add.u64": "++*arrivals;",
    "ld.acquire.gpu.global.u64": "wait_for(arrivals, goal), seen = *arrivals;",
    "barrier.cluster.arrive.release.aligned": "++cluster_arrivals;",
    "barrier.cluster.wait.acquire.aligned": "wait_for(&cluster_arrivals, ++self->cluster_turns * grid_size);",
    "prefetch.global.L2": ";",
    "mov.u64": "now = clock64();",
}
SHARED = "extern __shared__ __align__(128) char shared[];", "char* const shared = self->block->shared;"


@dataclass(frozen=True)
class Eager(Cuda):
    """Finds work so dear and barriers so cheap that the smallest program is spread over a scope."""

    scope: SyncScope = None
    room: int = 24 << 10

    @property
    def machine(self):
        return replace(super().machine, scopes=(self.scope,), shared_bytes=self.room, lanes=0.01)


class Memory(np.ndarray):
    def __int__(self):
        return self.ctypes.data


class Emulator(Device):
    """Its stream is a thread, so that the host runs beside a kernel."""

    name = description = "cuda"
    hertz = 1e9

    def __init__(self, dialect):
        self.dialect, self.open_rings, self._stream = dialect, set(), ThreadPoolExecutor(1)
        self._running = []

    @contextmanager
    def active(self):
        for rings in list(self.open_rings):
            rings.request_pause()
        yield

    def build(self, manifest):
        text = manifest.source.replace(*SHARED)
        text = re.sub(r'asm(?: volatile)?\("([\w.]+).*\);', lambda found: PTX.get(found[1], found[0]), text)
        for x in manifest.variants:
            text += f'extern "C" bool run_{x.name}(const long long* words, int blocks) {{\n'
            each = (f"launch({x.name}, words, blocks, {x.threads}, {x.shared_bytes}, {i})" for i in range(x.calls))
            text += f"  return {' && '.join(each)};\n}}\n"
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-std=c++20", "-w", "-shared", "-fPIC", "-include", Path(__file__).with_suffix(".h")]
            subprocess.run(["g++", *flags, "-xc++", "-", "-o", f"{folder}/k.so"], input=text.encode(), check=True)
            return (Path(folder, "k.so").read_bytes(),)

    def _open(self, module):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(*module.binaries)
            library = ctypes.CDLL(file.name)

        def launch(variant, blocks, arguments):
            (function := library[f"run_{variant.name}"]).restype = ctypes.c_bool
            self._running.append(self._stream.submit(function, (ctypes.c_int64 * len(arguments))(*arguments), blocks))

        return launch

    def load(self, module):
        launch = self._open(module)

        def run(batch, buffers):
            for step in batch.steps:
                launch(step.variant, step.number, [*(int(buffers[i]) + at for i, at in step.buffers), *step.dims])
            self._drain()

        return run

    def load_megakernel(self, module):
        launch, (variant,) = self._open(module), module.manifest.variants
        kernel = object.__new__(MegakernelLauncher)
        kernel._device, kernel._step = self, module.manifest.megakernel

        def start(arguments):
            launch(variant, variant.tiles, arguments)
            if not (kernel._step.loops or kernel._step.rings):
                self._drain()  # Its buffers may be dropped as soon as the call returns.

        kernel._launch = start
        return kernel

    def _drain(self):
        while self._running:
            assert self._running[0].result(), "a deadlock, or a write past shared memory"
            self._running[:1] = []

    def finish(self, fault, meanwhile=bool):
        try:
            mine = list(self._running)
            while wait(mine, 0).not_done:
                meanwhile() or time.sleep(1e-4)
        except BaseException:
            fault[0] = 3
            self._drain()
            raise

    @contextmanager
    def pinned(self, size):
        yield np.asarray(self.allocate(size))

    def seconds(self, launch, batch, buffers):
        start = time.perf_counter()
        launch(batch, buffers)
        return time.perf_counter() - start

    def roof(self, dtype):
        return Roof(1e10, 1e10)

    def allocate(self, size):
        memory = np.full(size + 512, 0xFF, np.uint8)
        return memory[-memory.ctypes.data % 256 :].view(Memory)

    def write(self, buffer, data, offset=0):
        self._drain()
        buffer[offset : offset + len(data)] = data

    def read(self, buffer, data, offset=0):
        self._drain()
        data[:] = buffer[offset : offset + len(data)]
