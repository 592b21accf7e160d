"""Measures the roofline of an OpenCL device."""

import math
from typing import Any

import numpy as np
import pyopencl as cl

from tandem.backends.gpu.module import device_code
from tandem.profiles.parts import Roof

_BYTES, _CHAINS, _TURNS, _TRIES = 128 << 20, 10, 2048, 5


def seconds_of(event: Any) -> float:
    event.wait()
    return float(event.profile.end - event.profile.start) / 1e9


def measure_roof(queue: Any) -> Roof:
    """The best of a few tries, at a copy that no cache holds and at float32 multiply-adds in registers."""
    width = queue.device.native_vector_width_float
    options = ["-w", f"-DCHAINS={_CHAINS}", f"-DTURNS={_TURNS}", f"-DVECTOR=float{width if width > 1 else ''}"]
    program = cl.Program(queue.context, device_code("opencl/roofline.cl")).build(options)
    size, items = min(_BYTES, queue.device.max_mem_alloc_size), 4096 * min(queue.device.max_compute_units, 256)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size) for _ in range(2)]
    for buffer in buffers:
        cl.enqueue_fill_buffer(queue, buffer, np.float32(0.5), 0, size)

    def best(name: str, items: int) -> float:
        kernel = cl.Kernel(program, name)
        threads = math.gcd(64, kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device))
        return min(seconds_of(kernel(queue, (items,), (threads,), *buffers)) for _ in range(_TRIES))

    return Roof(2 * size / best("copy", size // 64), 2 * width * _CHAINS * _TURNS * items / best("multiply", items))
