import ctypes
import os
import signal
from collections import OrderedDict
from dataclasses import asdict, dataclass
from functools import cache
from itertools import filterfalse

import numpy as np
import onnx
import pytest
from hypothesis import settings

from tandem import backends
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.megakernel.machine import SyncScope
from tandem.backends.opencl.dialect import OpenCL
from tandem.errors import DeviceError
from tests.emulator import Eager, Emulator
from tests.interpreted import DIALECTS, Interpreted
from tests.support import small_encoder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts deaf to the interrupts of tests.
os.environ["POCL_DEVICES"] = "pthread " * 4  # For meshes.
os.environ["TANDEM_VERIFY"] = "1"

DEVICES = ["numpy", "opencl", "opencl_gpu_schedules", "cuda", "sim", pytest.param("rtl", marks=pytest.mark.full)]
MODES = ["opencl_graph", "opencl_single", "opencl_gpu_single", "cuda_graph", "cuda_single", "cuda_cluster", "cuda_grid"]
MODES += ["emulated_graph", "emulated_cluster", "emulated_grid"]
"""More devices, for the tests that are marked `modes`. Its `quick` says how many seeds the quick run gives to each."""
SCOPES = {"cluster": SyncScope("cluster", 4, 1), "grid": SyncScope("grid", 5, 1)}


@dataclass(frozen=True)
class WithoutWgmma(Cuda):
    """Runs on Hopper the kernels of the GPUs before and after it."""

    def instructions(self, kind):
        return {} if kind == "wgmma" else super().instructions(kind)


@cache
def why_no_cuda():
    try:
        get_backend("cuda")
    except DeviceError as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail if CUDA is absent, instead of deselecting tests")


def widen_thread_stacks():
    """Under a GPU's schedules, PoCL keeps the arrays of all 256 work-items of a megakernel on one thread's stack."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(64 << 20))
    libc.pthread_setattr_default_np(attributes)


def pytest_configure(config):
    widen_thread_stacks()
    if config.getoption("--require-cuda") and why_no_cuda():
        raise pytest.UsageError(f"--require-cuda was given, but {why_no_cuda()}")


def pytest_terminal_summary(terminalreporter):
    if why_no_cuda():
        terminalreporter.write_line(f"Tests that need a GPU are deselected, because {why_no_cuda()}")


def deselect_cuda(config, items):
    def on_cuda(item):
        return hasattr(item, "callspec") and str(item.callspec.params.get("device")).startswith("cuda")

    config.hook.pytest_deselected(items=list(filter(on_cuda, items)))
    items[:] = filterfalse(on_cuda, items)


def pytest_generate_tests(metafunc):
    chosen = (name for mark in metafunc.definition.iter_markers("parametrize") for name in np.ravel(mark.args[0]))
    if "device" in metafunc.fixturenames and "device" not in chosen:
        more = MODES if metafunc.definition.get_closest_marker("modes") else []
        metafunc.parametrize("device", DEVICES + more, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """PoCL compiles slowly, so the quick run spares it the layers, and GPU schedules outside the tests of kernels."""
    if why_no_cuda():
        deselect_cuda(config, items)
    for item in items:
        slow = "opencl" if item.path.parent.name == "nn" else "opencl_gpu_schedules"
        if slow in item.name and not item.get_closest_marker("kernels"):
            item.add_marker(pytest.mark.full)
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if (mark := item.get_closest_marker("modes")) and given.get("device") in MODES:
            quick = mark.kwargs.get("quick", {}).get(given["device"], 0)
            if given.get("seed", 0) >= quick and not given["device"].startswith("cuda"):
                item.add_marker(pytest.mark.full)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The workers of one run share it, and so each other's builds of the RTL."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TANDEM_CACHE", str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache"))
        patch.delenv("TANDEM_DEVICE", raising=False)
        patch.delenv("TANDEM_MODE", raising=False)
        yield


@pytest.fixture
def device(request, monkeypatch):
    """A device's name. Without a GPU, its schedules still run on the CPU's OpenCL, and CUDA source on an emulator."""
    family, *options = request.param.split("_")
    scope = SCOPES.get(options[-1]) if options else None
    if options:
        monkeypatch.setenv("TANDEM_MODE", "single" if scope or "single" in options else "graph")
    if family in ("emulated", "interpreted"):
        others = backends._open
        emulator = (
            Interpreted(DIALECTS[options[0]])
            if family == "interpreted"
            else Emulator(Eager(75, 5, scope=scope or SCOPES["grid"]))
        )
        monkeypatch.setattr(backends, "_open", lambda name, index: emulator if name == "cuda" else others(name, index))
        monkeypatch.setattr("tandem.runtime.runner._programs", OrderedDict())
        return "cuda"
    if family == "cuda":
        gpu = get_backend("cuda")
        if "mma" in options:
            monkeypatch.setattr(gpu, "dialect", WithoutWgmma(**asdict(gpu.dialect)))
        if scope:
            if scope.name not in (x.name for x in gpu.dialect.machine.scopes):
                pytest.skip(f"this GPU has no {scope.name}")
            monkeypatch.setattr(gpu, "dialect", Eager(**asdict(gpu.dialect), scope=scope))
    if "gpu" in options:
        if not get_backend("opencl").dialect.is_cpu:
            pytest.skip("opencl is a GPU, and has these schedules already")
        monkeypatch.setattr(get_backend("opencl"), "dialect", OpenCL())
        if "single" in options:  # PoCL's optimiser lets the work-items of a group reach different copies of a barrier.
            monkeypatch.setattr(get_backend("opencl"), "_options", ["-w", "-cl-opt-disable"])
    return family


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def encoder(tmp_path):
    onnx.save(small_encoder(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"
