"""Folds the per-channel work after a convolution into its weights and its output stage."""

from dataclasses import replace

import numpy as np

from tandem.compiler.composites.integer_ops import BYTES, fixed_point
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.cascade import Requantization, WindowKind, WindowLayer
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.primitives import Cast, Constant, Elementwise
from tandem.compiler.passes.cascades.terms import Term, WindowOp

RESCALES = (Fn.RESCALE, Fn.RESCALE_DOUBLE)
FUNCTIONS = (Fn.ADD, Fn.SUB, Fn.MUL, Fn.MAX, Fn.MIN, *RESCALES)
"""An output stage can apply these to a feature map and constants."""


def with_output_stage(term: Term) -> tuple[Term, tuple[WindowLayer, ...]] | None:
    """Returns the windows that a term is made from, with layers that give the term itself, if there are such."""
    steps: list[tuple[Fn | None, list[Array]]] = []
    dtype = term.dtype
    while not isinstance(term.op, WindowOp):
        maps = [x for x in term.inputs if not isinstance(x.op, Constant)]
        if len(maps) != 1 or maps[0].geometry != term.geometry or not isinstance(term.op, Elementwise | Cast):
            return None
        fn = term.op.fn if isinstance(term.op, Elementwise) else None
        if fn not in (None, *FUNCTIONS) or (fn in (Fn.SUB, *RESCALES) and term.inputs[0] is not maps[0]):
            return None
        constants = [
            np.broadcast_to(x.op.array, term.geometry.channels) for x in term.inputs if isinstance(x.op, Constant)
        ]
        steps.insert(0, (Fn.ADD, [-constants[0]]) if fn is Fn.SUB else (fn, constants))
        (term,) = maps
    if not steps or term.op.has_output_stage:
        return None if steps else (term, term.op.layers)
    if (dtype in dtypes.FLOATS) != (term.dtype in dtypes.FLOATS):
        return None
    fold = _fold_floats if dtype in dtypes.FLOATS else _fold_integers
    layers = [fold(layer, list(steps), dtype) for layer in term.op.layers]
    return (term, tuple(filter(None, layers))) if all(layers) else None


_Steps = list[tuple[Fn | None, list[Array]]]
"""Functions with their constant operands, in order. None is a cast."""


def _fold_floats(layer: WindowLayer, steps: _Steps, dtype: dtypes.DType) -> WindowLayer | None:
    """Takes an affine function, as of a batch norm, then a clamp, and then a cast."""
    scales = layer.weights is not None and layer.weights.array.dtype == dtypes.float32 and not layer.is_interpolation
    scale, bias = np.ones(()), np.zeros(())
    adds = layer.kind is not WindowKind.MAX  # Sums of floats start from their bias, which a maximum cannot.
    while steps and ((steps[0][0] is Fn.ADD and adds) or (steps[0][0] is Fn.MUL and scales)):
        fn, (constant,) = steps.pop(0)
        if not np.isfinite(constant).all():
            return None
        scale, bias = (scale, bias + constant) if fn is Fn.ADD else (scale * constant, bias * constant)
    low, high = _take_clamp(steps)
    if steps not in ([], [(None, [])]) or (low is not None and high is not None and not (low <= high).all()):
        return None
    if layer.weights and scale.ndim:
        layer = replace(layer, weights=Constant(layer.weights.array * scale.astype(dtypes.float32)))
    return replace(layer, bias=_constant(bias.astype(dtypes.float32)), low=_constant(low), high=_constant(high))


def _fold_integers(layer: WindowLayer, steps: _Steps, dtype: dtypes.DType) -> WindowLayer | None:
    """Takes a bias, and then all or none of a rescale, a zero point, a clamp and a cast to bytes."""
    bias = np.zeros((), dtypes.int32)
    while steps and steps[0][0] is Fn.ADD:
        bias = bias + steps.pop(0)[1][0]
    layer = replace(layer, bias=_constant(bias))
    if not steps:
        return layer
    is_exact = layer.kind is WindowKind.MAX and layer.bias is None and steps[0][0] not in RESCALES
    fn, factor = steps.pop(0) if steps[0][0] in RESCALES else (Fn.RESCALE, list(fixed_point(1)))
    zero = steps.pop(0)[1][0] if steps and steps[0][0] is Fn.ADD else np.zeros(1, dtypes.int32)
    low, high = _take_clamp(steps)
    if dtype not in BYTES or steps != [(None, [])] or np.ptp(zero) or (not is_exact and (low is None or high is None)):
        return None
    # A maximum of codes lies within -128 and 255, whichever type they have.
    low, high = np.array(-128) if low is None else low, np.array(255) if high is None else high
    if (low > high).any() or low.min() < int(zero[0]) - 256 or high.max() > int(zero[0]) + 255:
        return None
    multiplier, shift = map(Constant, factor)
    requantization = Requantization(multiplier, shift, fn is Fn.RESCALE_DOUBLE, int(zero[0]))
    return replace(layer, requantization=requantization, low=Constant(low), high=Constant(high))


def _take_clamp(steps: _Steps) -> tuple[Array | None, Array | None]:
    limits: dict[Fn | None, Array] = {}
    while steps and steps[0][0] in {Fn.MAX, Fn.MIN} - limits.keys():
        fn, (limits[fn],) = steps.pop(0)
    return limits.get(Fn.MAX), limits.get(Fn.MIN)


def _constant(array: Array | None) -> Constant | None:
    """A vector as a constant. A scalar here is a default that no step has changed."""
    return Constant(array) if array is not None and array.ndim else None
