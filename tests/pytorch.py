"""PyTorch in float64, as the oracle for values and gradients."""

from dataclasses import dataclass

import numpy as np
import torch

import tandem as td
from tandem.backends import CHIPS
from tests.support import relative_l2

torch.set_num_threads(1)
N = td.Dim("n", max=40)
SIZES = (5, 19)


@dataclass
class Draw:
    """An input. Its values are standard normal unless `make(rng, shape, n)` gives others."""

    shape: tuple
    make: object = None

    def __call__(self, rng, n):
        shape = [n if size is N else size for size in self.shape]
        array = np.asarray(self.make(rng, shape, n) if self.make else rng.standard_normal(shape))
        return array.astype(np.float32) if array.dtype == np.float64 else array


def uniform(low, high, *shape):
    return Draw(shape, lambda rng, shape, n: rng.uniform(low, high, shape))


def integers(low, high, *shape):
    return Draw(shape, lambda rng, shape, n: rng.integers(low, n if high is N else high, shape))


def booleans(*shape):
    """The first along the last axis is false."""
    return Draw(shape, lambda rng, shape, n: (rng.random(shape) < 0.4) & (np.arange(shape[-1]) > 0))


def tolerance(device):
    return 1e-4 if device in CHIPS else 1e-5


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves(item)]
    return [] if tree is None else [tree]


def to_torch(array):
    tensor = torch.from_numpy(np.array(array))
    return tensor.double().requires_grad_() if tensor.is_floating_point() else tensor


def _weighted(xp, results, is_real):
    """A sum in which each element has a weight of its own."""

    def weights(y, i):
        ramp = xp.arange(y.size if xp is td else y.numel()).reshape(y.shape)
        return ((ramp * 7 + i) % 11 - 4) / 4

    return sum(((y * weights(y, i)).sum() for i, y in enumerate(results) if is_real(y)), xp.zeros(()))


def assert_near(actual, expected, bound, label, floor=0.0):
    """In relative L2 error. A value that is zero but for rounding is measured against `floor`."""
    actual, expected = np.asarray(actual), expected.detach().numpy()
    assert actual.shape == expected.shape, label
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
    elif np.linalg.norm(expected) < 1e-9 * floor:
        assert np.linalg.norm(actual) <= bound * floor, label
    else:
        assert (error := relative_l2(actual, expected)) <= bound, f"{label}: {error:.2g}"


def agree(device, ours, theirs, *draws, modules=(None, None), sizes=SIZES):
    """Results, and gradients in the inputs and the parameters, at each size and from one compilation."""
    draws = [x if isinstance(x, Draw) else Draw(x) for x in draws]
    rng, (module, twin) = np.random.default_rng(0), modules
    real = [i for i, draw in enumerate(draws) if draw(rng, 3).dtype == np.float32]

    def both(*inputs):
        def total(floats, module):
            results = leaves(ours(*(floats.get(i, x) for i, x in enumerate(inputs))))
            return _weighted(td, results, lambda y: y.dtype == td.float32), results

        return td.grad(total, (0, 1), has_aux=True)({i: inputs[i] for i in real}, module)

    dims = {f"inputs.{i}": {a: N for a, size in enumerate(x.shape) if size is N} for i, x in enumerate(draws)}
    compiled = td.jit(both, device=device, dims=dims)
    for n in sizes:
        arrays = [draw(rng, n) for draw in draws]
        (of_inputs, of_parameters), results = compiled(*arrays)
        tensors = list(map(to_torch, arrays))
        expected = leaves(theirs(*tensors))
        assert len(results) == len(expected)
        for i, pair in enumerate(zip(results, expected, strict=True)):
            assert_near(*pair, tolerance(device), f"result {i} at n={n}")
        wanted = {f"input {i}": (of_inputs[i], tensors[i]) for i in real}
        if module is not None:
            wanted |= {name: (of_parameters[x], twin.get_parameter(name)) for name, x in module.named_parameters()}
        total = _weighted(torch, expected, torch.is_floating_point) + sum(0 * x.sum() for _, x in wanted.values())
        gradients = torch.autograd.grad(total, [x for _, x in wanted.values()]) if wanted else []
        floor = max((float(x.norm()) for x in gradients), default=0)
        for (name, (actual, _)), gradient in zip(wanted.items(), gradients, strict=True):
            assert_near(actual, gradient, tolerance(device), f"gradient of {name} at n={n}", floor)
    assert compiled.stats.compiles == 1


def twins(make):
    """`make(nn)` for both libraries, with the same weights, none of them left at 0 or 1."""
    torch.manual_seed(0)
    ours, theirs = make(td.nn), make(torch.nn)
    with torch.no_grad():
        for x in theirs.parameters():
            x += 0.1 * torch.randn_like(x)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def layers_agree(device, make, *draws, call=lambda module, *inputs: module(*inputs), **options):
    ours, theirs = modules = twins(make)
    agree(device, lambda *x: call(ours, *x), lambda *x: call(theirs, *x), *draws, modules=modules, **options)
    for name, expected in theirs.state_dict().items():
        assert_near(ours.state_dict()[name], expected, tolerance(device), name)
