"""Resizing and its gradient, and the means to stop PyTorch from decomposing it into lookups while it traces."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._export.utils import _collect_all_valid_cia_ops_for_aten_namespace

from tandem import functions as td
from tandem.compiler.composites.resize import LINEAR, Points, Ratio, cubic
from tandem.compiler.ir.symbolic import Size, positive_part
from tandem.frontend.tensor import Tensor
from tandem.importers import sampling
from tandem.torch.operators.networks import pulled_back
from tandem.torch.table import OPERATORS, Operator
from tandem.torch.values import inverse_order, memory_order

_NAMES = (
    *(f"{kind}{axes}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
)
_DECOMPOSING_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _step(kind: str, size: Size, count: Size, scale: float) -> Ratio:
    """Returns the distance between points. PyTorch's linear and antialiased modes copy an axis that keeps its size."""
    step = Ratio.near(scale).inverse
    if not (1 < scale < 2 and ("linear" in kind or "aa" in kind)):
        return step
    keeps_size = positive_part(1 + size - count)
    return Ratio(step.numerator + keeps_size * (step.denominator - step.numerator), step.denominator)


def _resized(x: Tensor, kind: str, counts: Sequence[Size], corners: bool, scales: Sequence[float | None]) -> Tensor:
    for axis, (count, scale) in enumerate(zip(counts, scales, strict=True), 2):
        size = x.raw_shape[axis]
        step = _step(kind, size, count, scale) if scale else Ratio(size) * Ratio(count).inverse
        if kind.startswith("nearest"):
            x = sampling.nearest(x, axis, Points(step * Ratio(int("exact" in kind), 2), step, count), "floor")
            continue
        step = Ratio(size - 1) * Ratio(count - 1).inverse * Ratio(int(count != 1)) if corners else step
        points = Points(Ratio(0), step, count) if corners and "aa" not in kind else Points.centred(step, count)
        kernel = LINEAR if "linear" in kind else cubic(-0.5 if "aa" in kind else -0.75)
        x = sampling.filtered(x, axis, points, kernel, step if "aa" in kind else Ratio(1), within="aa" in kind)
    return x


def _resizing(name: str) -> dict[str, Operator]:
    def forward(x: Tensor, counts: Sequence[Size], *options: Any) -> Tensor:
        corners, *scales = (False, *options) if "nearest" in name else options
        return _resized(x, name.partition("upsample_")[2], counts, corners, scales)

    return {
        f"{name}.default": lambda out, x, counts, *options: forward(x, counts, *options),
        f"{name}_backward": lambda out, g, counts, shape, *options: pulled_back(
            lambda x: forward(x, counts, *options), g, td.zeros(shape, g.dtype)
        ),
    }


for _name in _NAMES:
    OPERATORS.update(_resizing(_name))


@contextmanager
def keeping_resize_whole() -> Iterator[None]:
    """Inside, PyTorch traces the operators above. It has Python kernels for them that no table of ours can turn off."""
    saved: dict[Any, dict[Any, Any]] = {}
    for name in _NAMES:
        packet, backward = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward").default
        saved |= {op: op.py_kernels for op in (packet.default, packet.vec, backward)}
        packet.default.py_kernels = {key: x for key, x in saved[packet.default].items() if key not in _DECOMPOSING_KEYS}
        by_size = partial(_by_output_size, packet.default, saved[packet.vec][DispatchKey.Autograd])
        packet.vec.py_kernels = saved[packet.vec] | dict.fromkeys(_DECOMPOSING_KEYS, by_size)
        backward.py_kernels = {DispatchKey.Meta: _gradient_like} | saved[backward]
    for op in saved:
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()
        # PyTorch may have listed its composite operators meanwhile, and would export with that list for ever after.
        _collect_all_valid_cia_ops_for_aten_namespace.cache_clear()


def _by_output_size(op: Any, decomposition: Callable[..., Any], x: torch.Tensor, size: Any, *options: Any) -> Any:
    """Calls the overload that takes a size. Integers are left to PyTorch, which rounds them in a way of its own."""
    if not x.is_floating_point():
        return decomposition(x, size, *options)
    *corners, factors = options
    size = upsample_compute_output_size(x.size(), size, factors)  # type: ignore[no-untyped-call]
    return op(x, size, *corners, *(factors or [None] * len(size)))


def _gradient_like(cotangent: torch.Tensor, _: Any, shape: Sequence[Any], *options: Any) -> torch.Tensor:
    """The gradient's shape rule. PyTorch's own takes no dynamic sizes."""
    order = memory_order(cotangent)
    return cotangent.new_empty([shape[axis] for axis in order]).permute(inverse_order(order))
