"""Which NVIDIA GPUs Tandem picks, and how it shares one with the display and with other libraries."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import tandem as td
from tandem import backends
from tandem.backends import get_backend
from tandem.backends.cuda import nvrtc
from tandem.errors import DeviceError, OutOfMemoryError, UnsupportedDeviceError

on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)
ARCHITECTURES = {12: [50, 60, 70, 75, 80, 86, 89, 90], 13: [75, 80, 86, 89, 90, 100, 120]}


@pytest.mark.parametrize(
    ("major", "architecture", "driver", "reason"),
    [
        (13, 90, 13000, None),
        (12, 70, 12040, None),
        (12, 90, 13000, None),
        (13, 70, 13000, "sm_75 and later, not sm_70; use CUDA 12"),
        (12, 35, 12040, "not sm_35; use opencl"),
        (12, 120, 13000, "does not know sm_120"),
        (13, 86, 12080, "supports CUDA 12.8, and NVRTC 13.0 needs 13.0; update the driver to 580"),
        (12, 86, 12020, "supports CUDA 12.2, and Tandem needs 12.3"),
    ],
)
def test_nvrtc_must_serve_the_gpu_and_its_driver(major, architecture, driver, reason, monkeypatch):
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", lambda: (0, major, 0))
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, ARCHITECTURES[major]))
    found = nvrtc.why_unsupported(architecture, driver)
    assert reason in found if reason else found is None


@pytest.fixture
def gpus(monkeypatch):
    """A list that stands for the machine's NVIDIA GPUs. None is an unsupported one."""
    present, usual = [], backends._open

    def open_device(family, index):
        if family != "cuda":
            return usual(family, index)
        if index >= len(present):
            raise DeviceError("cuda is absent")
        if present[index] is None:
            raise UnsupportedDeviceError("the GPU is too old")
        return present[index]

    monkeypatch.setattr(backends, "_open", open_device)
    monkeypatch.setattr(backends, "_best", cache(backends._best.__wrapped__))
    return present


def test_an_unsupported_gpu_falls_back_to_opencl_and_says_why(gpus):
    gpus.append(None)
    for pick in (get_backend, lambda: backends.backend_for_gpu("cuda:0")):
        with pytest.warns(UserWarning, match="using OpenCL .* because the GPU is too old"):
            assert pick().name == "opencl"
    with pytest.raises(td.TandemError, match="too old"):
        get_backend("cuda")


def test_a_supported_gpu_behind_an_unsupported_one_is_the_default(gpus):
    gpus += [None, second := get_backend("numpy")]
    assert get_backend() is backends.survey()["cuda:1"] is second


def test_the_suite_can_insist_on_a_gpu():
    command = [sys.executable, "-m", "pytest", "--require-cuda", "--collect-only", __file__]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "cuda is absent" in done.stderr


@pytest.mark.parametrize("device", ["emulated_grid", "cuda_single", "cuda_cluster", "cuda_grid"], indirect=True)
def test_a_megakernel_pauses_for_a_watchdog(device, monkeypatch, rng):
    gpu, x = get_backend(device), rng.integers(0, 9, (40, 8)).astype(np.int32)
    monkeypatch.setattr(gpu, "dialect", replace(gpu.dialect, watchdog=True))
    f = td.jit(lambda x, n: td.for_loop(n, lambda i, x: td.concat([x[-1:], x[:-1]]) + 1, x), device=device)
    for turns in (4**i + 1 for i in range(14)):
        np.testing.assert_array_equal(f(x, np.int32(turns)), np.roll(x, turns, 0) + turns)
        if f.stats.launches > 1:
            break
    assert f.stats.launches > 1


@on_cuda
def test_a_busy_default_stream_holds_up_no_call(device):
    import torch

    f = td.jit(lambda x: x + 1, device=device)
    f(x := np.ones(3, np.float32)).numpy()
    torch.cuda._sleep(3 * 10**9)
    assert f(x).tolist() == [2, 2, 2]
    assert not torch.cuda.default_stream().query()
    torch.cuda.synchronize()


@on_cuda
def test_pinned_input_may_change_once_the_call_returns(device):
    import torch

    f, x = td.jit(lambda x: x + 1, device=device), torch.ones(1 << 20).pin_memory()
    f(x.numpy()).numpy()
    with torch.cuda.stream(torch.cuda.ExternalStream(get_backend(device).stream.handle)):
        torch.cuda._sleep(10**8)
    y = f(x.numpy())
    x.zero_()
    assert np.unique(y.numpy()).tolist() == [2]


@pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)
def test_the_host_takes_branches_for_a_driver_without_switch_nodes(device, monkeypatch):
    monkeypatch.setattr(get_backend(device), "has_control_flow", False)

    def collatz(n):
        return td.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n)

    f = td.jit(lambda n: td.for_loop(5, lambda _, n: collatz(n), n), device=device)
    assert [f(np.int32(n)).item() for n in (6, 7, 6)] == [8, 52, 8]


@pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)
def test_a_full_gpu_is_an_error_and_stays_usable(device):
    x = np.ones(1, np.float32)
    with pytest.raises(OutOfMemoryError, match="cuda is out of memory"):
        td.jit(lambda x: x + td.zeros((2**19, 2**19)), device=device)(x)
    assert td.jit(lambda x: x + 1, device=device)(x).tolist() == [2]
