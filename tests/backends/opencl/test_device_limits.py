"""Programs keep within an OpenCL device's limits, and running out of memory is an error on every device."""

import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pyopencl as cl
import pytest

import tandem as td
from tandem.backends import get_backend
from tandem.backends.gpu.limits import BlockLimits
from tandem.compiler.tile.builders.pointwise import Pointwise
from tandem.errors import DeviceError, OutOfMemoryError


def every_family(x, w, long, rows):
    """On whole numbers, so that any order of summation is exact."""
    scattered = td.updated(w, rows, td.broadcast_to(w[0], (len(rows), w.shape[1])), add=True)
    return x @ w, td.sum(x, 0), x - td.max(x, 1, keepdims=True), td.sum(long, 1), x.T + 1, x + 1, scattered


def assert_every_family_is_right(rng, **options):
    x, w, long = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(601, 131), (131, 77), (3, 3001)])
    rows, f = rng.integers(0, 131, 530), td.jit(every_family, device="opencl", **options)
    scattered = w.copy()
    np.add.at(scattered, rows, w[0])
    expected = x @ w, x.sum(0), x - x.max(1, keepdims=True), long.sum(1), x.T + 1, x + 1, scattered
    for actual, right in zip(f(x, w, long, rows), expected, strict=True):
        np.testing.assert_array_equal(actual, right)


@pytest.fixture
def opencl(monkeypatch):
    """Changes fields of the device's dialect for one test, and gives the device."""

    def changed(**fields):
        device = get_backend("opencl")
        monkeypatch.setattr(device, "dialect", replace(device.dialect, **fields))
        monkeypatch.setattr(device, "_limits", fields.get("limits", device._limits))  # Larger kernels are refused.
        return device

    return changed


@pytest.mark.parametrize(
    ("threads", "kib"),
    [(48, 8), *(pytest.param(*x, marks=pytest.mark.full) for x in [(256, 32), (192, 16), (64, 32), (8, 1)])],
)
def test_work_groups_fit_the_device(threads, kib, opencl, rng):
    opencl(is_cpu=False, limits=BlockLimits(threads, kib << 10))
    assert_every_family_is_right(rng, mode="graph")


@pytest.mark.parametrize("profile", [False, True])
def test_a_kernel_that_the_driver_allows_fewer_threads_is_compiled_again(profile, opencl, monkeypatch, rng):
    def get_info(kernel, what, device, usual=cl.Kernel.get_work_group_info):
        return 64 if what == cl.kernel_work_group_info.WORK_GROUP_SIZE else usual(kernel, what, device)

    device, loaded = opencl(is_cpu=False), []
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", get_info)
    monkeypatch.setattr(device, "load", lambda x, load=device.load: loaded.append(x.manifest) or load(x))
    x = rng.integers(-9, 9, (70, 45)).astype(np.float32)
    np.testing.assert_array_equal(td.jit(td.matmul, device="opencl", mode="graph", profile=profile)(x, x.T), x @ x.T)
    assert [max(variant.threads for variant in manifest.variants) for manifest in loaded] == [256, 64]


def test_a_users_schedule_that_is_too_wide_is_refused(opencl):
    opencl(limits=BlockLimits(256, 32 << 10))
    f = td.jit(td.exp, device="opencl", schedules=lambda *_: Pointwise(1, 512, 1, strips=1))
    with pytest.raises(DeviceError, match=r"has 512 threads .* allows it 256 threads"):
        f(np.ones(2000, np.float32))


@pytest.fixture
def small_allocations(opencl, monkeypatch):
    monkeypatch.setattr(opencl(largest_buffer=16 << 10)._memory, "_largest", 16 << 10)


@pytest.mark.usefixtures("small_allocations")
def test_weights_and_arena_span_several_allocations(rng):
    """Each weight is exactly as large as an allocation may be, and at 64 rows so is each activation."""
    weights = rng.standard_normal((4, 64, 64), np.float32) / 8

    def network(x, loop=td.for_loop, tanh=td.tanh):
        hidden = [x]
        for w in weights:
            hidden.append(tanh(hidden[-1] @ w))
        x = loop(3, lambda _, x: tanh(tanh(x @ weights[0]) @ weights[1]), hidden.pop())
        for skip, w in zip(hidden[::-1], weights, strict=True):
            x = tanh(x @ w) + skip
        return x

    def python_loop(count, body, x):
        for i in range(count):
            x = body(i, x)
        return x

    f = td.jit(lambda x: network(x), device="opencl", dims={"x": {0: td.Dim("n", max=64)}})
    for rows in (3, 64, 29):
        x = rng.standard_normal((rows, 64), np.float32)
        np.testing.assert_allclose(f(x), network(np.float64(x), python_loop, np.tanh), atol=1e-4)
        assert f.stats.arena_bytes > 16 << 10 or rows == 3


@pytest.mark.usefixtures("small_allocations")
def test_one_tensor_beyond_the_largest_allocation_is_an_error():
    with pytest.raises(DeviceError, match="allows a buffer 16,384 bytes, and this program needs one of 16,388; split"):
        td.jit(td.exp, device="opencl")(np.ones(4097, np.float32))


def test_tensors_beyond_the_whole_memory_are_an_error(monkeypatch):
    memory = get_backend("opencl")._memory
    f = td.jit(lambda x: x + td.zeros(1 << 20), device="opencl")
    monkeypatch.setattr(memory, "_total", memory._pool.active_bytes + (10 << 20))
    kept = []
    with pytest.raises(OutOfMemoryError, match="opencl is out of memory"):
        kept.extend(f(1.0) for _ in range(1000))
    kept.clear()
    assert np.asarray(f(2.0))[-1] == 2


UNDER_A_LIMIT = """
import resource, sys, numpy as np, tandem as td
for device in sys.argv[1:]:
    f = td.jit(lambda x, y: x + y.T, device=device, dims={name: {0: td.Dim(name, max=20000)} for name in "xy"})
    small, large = np.ones((2, 1), np.float32), np.ones((20000, 1), np.float32)
    f(small, small).numpy()
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20), resource.RLIM_INFINITY))
    try:
        f(large, large)
    except td.TandemError as error:
        print(device, "out of memory" in str(error), f(small, small).tolist() == [[2, 2], [2, 2]])
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
"""


def test_a_process_that_runs_out_of_memory_goes_on():
    cpu = next(device for i in count() if (device := get_backend(f"opencl:{i}")).dialect.is_cpu)
    devices = [cpu.name, "numpy", "sim"]
    printed = subprocess.check_output([sys.executable, "-c", UNDER_A_LIMIT, *devices], text=True)
    assert printed.splitlines() == [f"{device} True True" for device in devices]
