"""Register-blocked stencils and broadcasts against PyTorch, with blocks that do not divide their axes."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.tile import ir
from tandem.compiler.tile.builders.register_blocking import RegisterBlocked
from tandem.nn import functional
from tests.compiler.tile.test_builders import Spy
from tests.convolutions import Case, integers

DEVICES = ["interpreted_sm90", "cuda_graph"]
on_gpus = pytest.mark.parametrize("device", [*DEVICES, "interpreted_portable", "opencl_gpu_schedules"], indirect=True)
pytestmark = pytest.mark.kernels


def channels_last(convolve, permute, *geometry):
    return lambda x, w: permute(convolve(permute(x, (0, 3, 1, 2)), w, None, *geometry), (0, 2, 3, 1))


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(("width", "stride", "sides"), [(3, 1, (13, 14)), (7, 1, (11, 14)), (5, 2, (21, 16))])
def test_depthwise_convolutions_and_their_gradients(device, width, stride, sides, rng, monkeypatch):
    monkeypatch.setattr("tandem.backends.gpu.schedules._LEAST_IM2COL", 0)
    channels = 8 * get_backend(device).dialect.processors
    geometry = stride, width // 2, 1, channels
    arrays = [integers(rng, 20, *sides, channels), integers(rng, channels, 1, width, width)]
    ours = channels_last(functional.conv2d, td.permute_dims, *geometry)
    case = Case(ours, channels_last(torch.nn.functional.conv2d, torch.permute, *geometry), arrays)
    f = td.jit(case.with_gradients, device=device, schedules=(spy := Spy()))
    for found, expected in zip(f(*arrays), case.expected(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())
    assert "RegisterBlocked" in spy.names


@on_gpus
def test_rows_share_what_is_broadcast_over_them_at_any_size(device, rng):
    def function(x, scale, shift):
        return td.tanh(x * scale + shift)

    f = td.jit(function, device=device, schedules=(spy := Spy()), dims={"x": {0: td.Dim("n", min=4, max=50_000)}})
    for rows in (4, 1003):
        x, scale, shift = (rng.standard_normal(shape, np.float32) for shape in [(rows, 20), 20, 20])
        np.testing.assert_allclose(f(x, scale, shift), np.tanh(np.float64(x) * scale + shift), atol=1e-6)
    assert spy.names == {"RegisterBlocked"}


def test_eight_neighbours_of_a_3x3_stencil_load_30_taps_and_9_weights():
    x, w = np.zeros((32, 56, 56, 96), td.bfloat16), np.ones((96, 1, 3, 3), td.bfloat16)
    graph = td.jit(channels_last(functional.conv2d, td.permute_dims, 1, 1, 1, 96)).graph(x, w)
    kernel = program_for(graph, Cuda(), td.float32, "graph").calls[-1].kernel
    (candidate,) = Cuda().candidates(kernel)
    assert isinstance(candidate.schedule, RegisterBlocked)
    assert sum(isinstance(op, ir.Load) for op in ir.walk(Cuda().tile_program(kernel, candidate.schedule).body)) == 39
