"""Random convolutions and pooling, written once for Tandem and for PyTorch, and a way to run them after lowering."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import tandem as td
from tandem.backends.reference import Interpreter
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.compiler.passes.implicit_gemm import lower_convolutions
from tandem.compiler.passes.layout import propagate_layouts
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target
from tandem.nn import convolution, pooling
from tests.support import Chooser

GPU = Target("a GPU", convolves=True, pads=True, channels=8)
TARGETS = {"gpu": GPU, "dma": replace(GPU, channels=1, caches_loads=False)}
TARGETS["dma without padding"] = replace(TARGETS["dma"], pads=False)


@dataclass(frozen=True)
class Case:
    ours: Any
    theirs: Any
    arrays: list

    def with_gradients(self, *tensors):
        """The result, and the gradients of half its sum of squares."""
        return [self.ours(*tensors), *td.grad(lambda xs: td.sum(td.square(self.ours(*xs))) / 2)(list(tensors))]

    def expected(self):
        tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in self.arrays]
        result = self.theirs(*tensors)
        return [x.detach().numpy() for x in (result, *torch.autograd.grad(result.square().sum() / 2, tensors))]


def integers(rng, *shape):
    return rng.integers(-2, 3, shape).astype(np.float32)


def random_convolution(seed):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    axes, groups, inputs, outputs = choose([1, 2, 2, 3]), choose([1, 1, 3]), choose([1, 3, 9]), choose([1, 2, 8])
    widths = [choose([1, 2, 3, 3, 8] if axes < 3 else [1, 2, 3]) for _ in range(axes)]
    stride, dilation, padding = ([choose(x) for _ in widths] for x in ([1, 1, 2, 3], [1, 1, 2], [0, 1, 2]))
    sizes = [(width - 1) * gap + choose([1, 4, 5]) for width, gap in zip(widths, dilation, strict=True)]
    x = integers(rng, choose([1, 2, 3]), groups * inputs, *sizes)
    if seed % 3 == 2:
        x = integers(rng, *x.shape[:2], *(size + 4 for size in sizes))
        geometry = stride, padding, [choose(range(step)) for step in stride], groups, dilation
        ours, theirs = convolution._convolve_transposed, getattr(torch.nn.functional, f"conv_transpose{axes}d")
        weights = integers(rng, groups * inputs, outputs, *widths)
    else:
        geometry = stride, padding, dilation, groups
        ours, theirs = convolution._convolve, getattr(torch.nn.functional, f"conv{axes}d")
        weights = integers(rng, groups * outputs, inputs, *widths)
    arrays = [x, weights, integers(rng, groups * outputs)]
    return Case(lambda *xs: ours(axes, *xs, *geometry), lambda *xs: theirs(*xs, *geometry), arrays)


def random_pooling(seed):
    """The values have ties, so the gradient shows which maximum was taken."""
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    axes, kind = choose([1, 2, 2, 3]), ("max", "avg")[seed % 2]
    widths = [choose([1, 2, 3, 8] if axes < 3 else [2, 3]) for _ in range(axes)]
    geometry = [widths, [choose([1, 2, 3, width]) for width in widths], [choose([0, width // 2]) for width in widths]]
    options = {"ceil_mode": choose([False, True])}
    options |= {"dilation": choose([1, 1, 2])} if kind == "max" else {"count_include_pad": choose([False, True])}
    x = integers(rng, choose([1, 2]), choose([1, 5, 8]), *(2 * width + choose([0, 1, 3]) for width in widths))
    ours, theirs = getattr(pooling, f"_{kind}_pool"), getattr(torch.nn.functional, f"{kind}_pool{axes}d")
    return Case(lambda x: ours(axes, x, *geometry, **options), lambda x: theirs(x, *geometry, **options), [x])


def lowered(graph, target):
    """The graph after implicit GEMM and layout propagation."""
    return propagate_layouts(lower_convolutions(simplify(decompose_unsupported(graph, target)), target), target)


def interpreted(graph, *arrays):
    interpreter = Interpreter(graph)
    sizes = {
        size: n
        for x, array in zip(graph.inputs, arrays, strict=True)
        for size, n in zip(x.shape, array.shape, strict=True)
    }
    return interpreter.run(arrays, {dim: sizes[dim] for dim in graph.dims})[0]
