"""Expresses convolutions, resizes and movements of channels as window layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tandem.compiler.composites.integer_ops import fixed_point
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.cascade import Requantization, Span, Taps, WindowKind, WindowLayer
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.primitives import Constant

T = TypeVar("T")

_WEIGHT_STEPS = 256
"""A resize's weights are multiples of one over this, which bfloat16 holds, so that their sum stays 1."""


def along_both(values: Sequence[T], missing: T, transposed: bool = False) -> tuple[T, T]:
    """Pads a value for each spatial axis to one for the rows and one for the columns, which `transposed` swaps."""
    rows, columns = (missing, missing, *values)[-2:]
    return (columns, rows) if transposed else (rows, columns)


def convolution(weights: Array, window: tuple[Taps, Taps], transposed: bool) -> WindowLayer:
    """Takes weights [groups, outputs, inputs, *widths]."""
    groups, outputs, inputs = weights.shape[:3]
    weights = weights.reshape(groups * outputs, inputs, *along_both(weights.shape[3:], 1))
    weights = weights.transpose(3, 2, 1, 0) if transposed else weights.transpose(2, 3, 1, 0)
    return WindowLayer(window=window, weights=Constant(weights), groups=groups)


def copy(dtype: DType, window: tuple[Taps, Taps] = (Taps(), Taps())) -> WindowLayer:
    """Returns a layer that copies the pixels of its image. Of a float32 it keeps at least 14 bits."""
    return _keeping_codes(WindowLayer(kind=WindowKind.MAX, window=window), dtype)


def gather(dtype: DType, indices: Array, fill: float = 0) -> WindowLayer:
    """A layer that picks channels. Where an index is -1, it gives `fill`."""
    bias = np.where(indices < 0, fill, 0).astype(dtypes.arithmetic_type(dtype))
    return _keeping_codes(WindowLayer(kind=WindowKind.GATHER, weights=Constant(indices), bias=Constant(bias)), dtype)


def _keeping_codes(layer: WindowLayer, dtype: DType) -> WindowLayer:
    if dtype in dtypes.FLOATS:
        return layer
    multiplier, shift = map(Constant, fixed_point(1))
    low, high = (Constant(np.array(limit)) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return replace(layer, requantization=Requantization(multiplier, shift), low=low, high=high)


def resize(indices: Array, weights: Array, axis: int, channels: int) -> Iterator[WindowLayer]:
    """Takes [taps, points], and yields a depthwise layer for each run of evenly spaced points with equal weights."""
    filters: dict[tuple[float, ...], dict[int, int]] = {}
    for point, (places, parts) in enumerate(zip(indices.T, weights.T, strict=True)):
        sums = np.cumsum(np.bincount(places, parts))
        rounded = np.diff(np.rint(sums * _WEIGHT_STEPS), prepend=0) / _WEIGHT_STEPS
        first, *_ = used = np.flatnonzero(rounded).tolist()
        filters.setdefault(tuple(rounded[first : used[-1] + 1]), {})[point] = first
    for taps, firsts in filters.items():
        shape = (*along_both([len(taps)], 1, transposed=axis == 0), 1, channels)
        array = np.broadcast_to(np.array(taps, dtypes.float32).reshape(*shape[:2], 1, 1), shape)
        for span, first, stride in _progressions(firsts):
            yield WindowLayer(
                window=along_both([Taps(len(taps), stride, padding=-first)], Taps(), transposed=axis == 0),
                weights=Constant(array),
                groups=channels,
                spans=along_both([span], Span(), transposed=axis == 0),
                is_interpolation=True,
            )


def _progressions(firsts: dict[int, int]) -> Iterator[tuple[Span, int, int]]:
    """Splits points, each with the first element that it reads, into runs in which both advance evenly."""
    points = list(firsts)
    while points:
        start, *rest = points
        step, stride = (rest[0] - start, firsts[rest[0]] - firsts[start]) if rest else (1, 1)
        count = 1
        while stride > 0 and count < len(points) and points[count] == start + count * step:
            if firsts[points[count]] != firsts[start] + count * stride:
                break
            count += 1
        yield Span(start, points[count - 1] + 1, step), firsts[start], stride if count > 1 else 1
        points = points[count:]


def phase_of(layer: WindowLayer, channels: Array, spans: tuple[Span, Span]) -> WindowLayer:
    """The part of a convolution that gives some of its channels, which depth-to-space moves to one phase."""

    def picked(constant: Constant) -> Constant:
        return Constant(constant.array[..., channels]) if constant.array.ndim else constant

    assert layer.weights
    weights, window = layer.weights.array[..., channels], list(layer.window)
    for axis, taps in enumerate(layer.window):
        used = np.flatnonzero((weights != layer.weight_zero).any(tuple({0, 1, 2, 3} - {axis})))
        first, last = (int(used[0]), int(used[-1])) if used.size else (0, 0)
        weights = weights.take(range(first, last + 1), axis)
        window[axis] = replace(taps, width=last + 1 - first, padding=taps.padding - first * taps.dilation)
    factor = layer.requantization
    return replace(
        layer,
        window=along_both(window, Taps()),
        weights=Constant(weights),
        bias=layer.bias and picked(layer.bias),
        requantization=factor and replace(factor, multiplier=picked(factor.multiplier), shift=picked(factor.shift)),
        low=layer.low and picked(layer.low),
        high=layer.high and picked(layer.high),
        spans=spans,
    )
