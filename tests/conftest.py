import numpy as np
import onnx
import pytest
from hypothesis import settings

from tandem.backends import get_backend
from tandem.backends.opencl.dialect import OpenCL
from tandem.errors import DeviceError
from tests.support import small_encoder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

DEVICES = ["numpy", "opencl", "opencl_gpu_schedules", "cuda", "sim", pytest.param("rtl", marks=pytest.mark.full)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """PoCL compiles slowly, so the quick run spares it the layers, and GPU schedules outside the tests of kernels."""
    for item in items:
        slow = "opencl" if item.path.parent.name == "nn" else "opencl_gpu_schedules"
        if slow in item.name and not item.get_closest_marker("kernels"):
            item.add_marker(pytest.mark.full)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TANDEM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TANDEM_DEVICE", raising=False)
        yield


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """A device's name. The schedules for GPUs also run on the CPU's OpenCL, so that they are tested without a GPU."""
    if request.param == "cuda":
        try:
            get_backend("cuda")
        except DeviceError as error:
            pytest.skip(str(error))
    if request.param != "opencl_gpu_schedules":
        return request.param
    if not get_backend("opencl").dialect.is_cpu:
        pytest.skip("opencl is a GPU, and has these schedules already")
    monkeypatch.setattr(get_backend("opencl"), "dialect", OpenCL())
    return "opencl"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def encoder(tmp_path):
    onnx.save(small_encoder(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"
