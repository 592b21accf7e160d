"""Measures the roofline of an OpenCL device."""

import math
from typing import Any

import numpy as np
import pyopencl as cl

from tandem.backends.gpu.dialect import device_code
from tandem.profiles.parts import Roof

_COPY_BYTES = 128 << 20
"""The size of the timed copy, which no cache holds."""
_CHAINS = 10
"""The independent chains of multiply-adds in a work-item, which hide their latency."""
_ITERATIONS = 2048
_TRIES = 5


def seconds_of(event: Any) -> float:
    """Waits for an event, and returns the time that its command took on the device."""
    event.wait()
    return float(event.profile.end - event.profile.start) / 1e9


def measure_roof(queue: Any) -> Roof:
    """Measures the bandwidth of a copy and the rate of float32 multiply-adds, each as the best of a few tries."""
    width = queue.device.native_vector_width_float
    options = ["-w", f"-DCHAINS={_CHAINS}", f"-DTURNS={_ITERATIONS}", f"-DVECTOR=float{width if width > 1 else ''}"]
    program = cl.Program(queue.context, device_code("opencl/roofline.cl")).build(options)
    size, items = min(_COPY_BYTES, queue.device.max_mem_alloc_size), 4096 * min(queue.device.max_compute_units, 256)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size) for _ in range(2)]
    for buffer in buffers:
        cl.enqueue_fill_buffer(queue, buffer, np.float32(0.5), 0, size)

    def best(name: str, items: int) -> float:
        kernel = cl.Kernel(program, name)
        threads = math.gcd(64, kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device))
        return min(seconds_of(kernel(queue, (items,), (threads,), *buffers)) for _ in range(_TRIES))

    return Roof(
        2 * size / best("copy", size // 64), 2 * width * _CHAINS * _ITERATIONS * items / best("multiply", items)
    )
