"""Random programs on every device, against the same steps in NumPy float64."""

from dataclasses import replace

import numpy as np
import pytest

import tandem as td
from tests.random_programs import RandomProgram, vary_costs, with_large
from tests.support import Chooser, assert_close, seeds

pytestmark = pytest.mark.kernels


def check(seed, device, tolerance, **options):
    program, rng = RandomProgram(seed), np.random.default_rng(seed)
    compiled = td.jit(program.trace, device=device, dims=program.dims, **options)
    for inputs in program.inputs(rng):
        for actual, expected in zip(compiled(*inputs), program.expected(*inputs), strict=True):
            assert_close(actual, expected, tolerance, str([x.shape for x in inputs]))
    assert compiled.stats.compiles == 1


@pytest.mark.modes(quick={"opencl_single": 20, "opencl_gpu_single": 3, "emulated_cluster": 3})
@pytest.mark.parametrize("seed", seeds(14, 150))
def test_in_fp32(device, seed):
    check(seed, device, 1e-4)


@pytest.mark.parametrize(
    "device", ["opencl_graph", "opencl_gpu_schedules", "interpreted_sm90", "cuda_graph", "sim"], indirect=True
)
@pytest.mark.parametrize("seed", seeds(8, 100))
def test_under_other_cost_models(device, seed, monkeypatch, tmp_path):
    """With cheap launches and many processors, small tensors take the paths of large ones.

    The programs are those of `test_in_fp32` and `test_in_bf16`, which are known to be well-conditioned.
    """
    choose = Chooser(seed)
    large, processors, operations = choose([1, 16, 256, 4096]), choose([1, 16, 132]), choose([1, 64, 4096])
    changes = {"processors": processors, "operations_per_cycle": operations}
    vary_costs(monkeypatch, tmp_path, lambda costs: replace(with_large(costs, large), **changes))
    if seed % 3:
        check(seed, device, 1e-4)
    else:
        check(1000 + seed // 3, device, 0.1, dtype="bf16")


def test_sizes_whose_hashes_collide_in_a_librarys_table():
    check(105, "sim", 1e-4)


@pytest.mark.modes(quick={"opencl_graph": 3})
@pytest.mark.parametrize("seed", seeds(6, 50))
def test_in_bf16(device, seed):
    check(1000 + seed, device, 0.1, dtype="bf16")


@pytest.mark.parametrize("chip", ["tiny", "small", "large"])
@pytest.mark.parametrize("seed", seeds(10, 100))
def test_on_other_chips(chip, seed):
    check(2000 + seed, "sim", 1e-4, chip=chip)


@pytest.mark.modes(quick={"opencl_graph": 3})
@pytest.mark.parametrize("seed", seeds(8, 40))
def test_gradients(device, seed):
    """Against the change of the float64 steps along a random direction."""
    program, rng = RandomProgram(3000 + seed), np.random.default_rng(seed)
    gradient = td.grad(lambda a, b, c: sum(td.asinh(y).sum() for y in program.trace(a, b, c)), (0, 1, 2))
    compiled = td.jit(gradient, device=device, dims=program.dims)
    for inputs in program.inputs(rng):
        directions = [rng.standard_normal(x.shape) for x in inputs]
        gradients = compiled(*inputs)
        ends = (program.expected(*(x + h * v for x, v in zip(inputs, directions, strict=True))) for h in (1e-7, -1e-7))
        slope = sum((np.asinh(a) - np.asinh(b)).sum() for a, b in zip(*ends, strict=True)) / 2e-7
        parts = np.concatenate([(x.numpy() * v).ravel() for x, v in zip(gradients, directions, strict=True)])
        assert abs(parts.sum() - slope) <= 1e-3 * max(np.linalg.norm(parts), 1e-2)
