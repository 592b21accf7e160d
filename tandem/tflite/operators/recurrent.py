"""RNN, LSTM and SVDF. Each keeps its state in variable tensors, and so from one call to the next."""

from collections.abc import Callable, Sequence
from functools import cache
from math import log2
from typing import Any

import numpy as np

from tandem import functions as td
from tandem.compiler.composites.axes import reduce_axes
from tandem.compiler.composites.integer_ops import rescaled
from tandem.compiler.composites.quantized_arithmetic import all_codes
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import constant_array, is_constant
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.primitives import require
from tandem.frontend import control_flow
from tandem.frontend.tensor import Tensor
from tandem.importers.quantization import integer_matmul
from tandem.nn.layers import linear
from tandem.tflite.fixed_point import INT16
from tandem.tflite.node import TfliteNode, clamp, operator, quantized

# The positions of an LSTM's inputs. Its gates are in the order input, forget, cell, output.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _NORM_WEIGHTS = range(1, 5), range(5, 9), range(12, 16), range(20, 24)
_PEEPHOLES = {0: 9, 1: 10, 3: 11}
_PROJECTION, _PROJECTION_BIAS, _HIDDEN, _CELL, _LSTM_INPUTS = 16, 17, 18, 19, 24
_NORM_EPSILON = 1e-8
_GATE_INTEGER_BITS = 3


def _reals(node: TfliteNode, inputs: Sequence[Tensor | None]) -> list[Any]:
    return [None if x is None else node.real(i, x) for i, x in enumerate(inputs)]


def _recur(node: TfliteNode, step: Callable[..., tuple[Tensor, ...]], xs: Tensor, first: dict[int, Tensor]) -> Tensor:
    """Steps along a sequence, or once for a matrix, and stores the last state in the inputs that `first` numbers.

    A step takes its input and the state, and gives the next state, whose first part is the output.
    """
    require(xs.ndim in (2, 3), "it takes a batch of vectors, or of sequences of them")
    time = 0 if node.operation.options.get("TimeMajor", True) else 1
    state = tuple(td.reshape(x, (xs.raw_shape[1 - time if xs.ndim == 3 else 0], -1)) for x in first.values())
    if xs.ndim == 2:
        ys = (state := step(xs, *state))[0]
    else:
        state, ys = control_flow.scan(lambda old, x: (new := step(x, *old), new[0]), state, td.swapaxes(xs, 0, time))
        ys = td.swapaxes(ys, 0, time)
    for index, last in zip(first, state, strict=True):
        node.store(index, last)
    return ys


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(node: TfliteNode, *inputs: Tensor) -> Tensor:
    x, weights, recurrent, bias, hidden = _reals(node, inputs)
    return _recur(node, lambda y, h: (node.activated(y + linear(h, recurrent)),), linear(x, weights, bias), {4: hidden})


def _gates(node: TfliteNode, inputs: Sequence[Tensor | None]) -> list[int]:
    """The gates that have weights. Where the input gate has none, it is the complement of the forget gate."""
    is_plain = not (node["KernelType"] or node["DiagonalRecurrentTensors"])
    require(is_plain, "its basic kernel, and diagonal recurrent weights, are not supported")
    return [1, 2, 3] if inputs[_INPUT_WEIGHTS[0]] is None else [0, 1, 2, 3]


def _clipped(x: Tensor, limit: float) -> Tensor:
    return clamp(x, (-limit, limit)) if limit > 0 else x


@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(node: TfliteNode, *given: Tensor | None) -> Tensor:
    inputs = _reals(node, [*given, *[None] * (_LSTM_INPUTS - len(given))])
    gates = _gates(node, inputs)
    weights, recurrent = (td.concat([inputs[row[i]] for i in gates]) for row in (_INPUT_WEIGHTS, _RECURRENT_WEIGHTS))

    def step(x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        sums = dict(zip(gates, td.split(x + linear(hidden, recurrent), len(gates), -1), strict=True))

        def gate(i: int, cell: Tensor) -> Tensor:
            y = sums[i]
            if i in _PEEPHOLES and inputs[_PEEPHOLES[i]] is not None:
                y = y + inputs[_PEEPHOLES[i]] * cell
            if inputs[_NORM_WEIGHTS[i]] is not None:
                y = td.layer_norm(y, inputs[_NORM_WEIGHTS[i]], eps=_NORM_EPSILON)
            return td.add(y, inputs[_BIASES[i]])

        forget = td.sigmoid(gate(1, cell))
        admit = td.sigmoid(gate(0, cell)) if 0 in gates else 1 - forget
        cell = _clipped(forget * cell + admit * node.activated(gate(2, cell)), node["CellClip"])
        hidden = td.sigmoid(gate(3, cell)) * node.activated(cell)
        if inputs[_PROJECTION] is not None:
            hidden = _clipped(linear(hidden, inputs[_PROJECTION], inputs[_PROJECTION_BIAS]), node["ProjClip"])
        return hidden, cell

    return _recur(node, step, linear(inputs[0], weights), {i: inputs[i] for i in (_HIDDEN, _CELL)})


def _rescaled(x: Tensor, factor: Any) -> Tensor:
    return Tensor(rescaled(x.node, factor, double_rounding=True))


def _as_int16(x: Tensor) -> Tensor:
    return clamp(x, (-1 - INT16.one, INT16.one))


@cache
def _table(function: Callable[[Array, int], Array], integer_bits: int) -> Array:
    return function(all_codes(dtypes.int16).astype(np.int64), integer_bits).astype(np.int32)


def _byte_linear(x: Tensor, zero: int, weights: Tensor) -> Tensor:
    sums = integer_matmul(td.flatten(x, 0, -2), td.asarray(zero, x.dtype), weights.T, td.zeros((), weights.dtype))
    return td.reshape(sums, (*x.raw_shape[:-1], weights.raw_shape[0]))


@quantized("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _quantized_lstm(node: TfliteNode, *given: Tensor | None) -> Tensor:
    """Imports an LSTM with int8 inputs and weights, and an int16 cell. Its gates are tables of all int16 values."""
    inputs: list[Any] = [*given, *[None] * (_LSTM_INPUTS - len(given))]
    is_plain = all(inputs[i] is None for i in (*_PEEPHOLES.values(), _PROJECTION, *_NORM_WEIGHTS))
    require(is_plain, "on integers, it cannot have peepholes, a projection or layer norm")
    require(len(node.operation.intermediates) == 5, "on integers, it needs the scales of five intermediate tensors")
    gates, result, cell_scale = (
        _gates(node, inputs),
        node.operation.intermediates[4].params,
        node.input(_CELL).params.scale,
    )
    cell_bits = INT16.bits + round(log2(cell_scale))
    require(node.input(_CELL).dtype == dtypes.int16 and 0 <= cell_bits <= 6, "its cell must be int16, up to at most 64")
    cell_limit = int(min(float(node["CellClip"]) / cell_scale, INT16.one))

    def projected(index: int, x: Tensor, row: range, bias: Tensor | None) -> Tensor:
        params = node.input(index).params
        scales = [np.float32(node.input(row[i]).params.scale) for i in gates]
        factors = np.multiply(scales, np.float32(params.scale)) * 2 ** (INT16.bits - _GATE_INTEGER_BITS)
        sums = _byte_linear(x, params.zero, td.concat([inputs[row[i]] for i in gates]))
        return _rescaled(sums if bias is None else sums + bias, np.repeat(factors, int(inputs[row[1]].raw_shape[0])))

    def through(function: Callable[[Array, int], Array], x: Tensor, integer_bits: int = _GATE_INTEGER_BITS) -> Tensor:
        return td.take(_table(function, integer_bits), x + (1 + INT16.one), 0)

    def shifted(x: Tensor, bits: int) -> Tensor:
        return x + (1 << bits - 1) + (x >> 31) >> bits

    def step(x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        both = _as_int16(x + projected(_HIDDEN, hidden, _RECURRENT_WEIGHTS, None))
        sums = dict(zip(gates, td.split(both, len(gates), -1), strict=True))
        forget = through(INT16.sigmoid, sums[1])
        admit = through(INT16.sigmoid, sums[0]) if 0 in gates else INT16.one - forget
        added = shifted(admit * through(INT16.tanh, sums[2]), INT16.bits + cell_bits)
        cell = _clipped(_as_int16(shifted(forget * cell, INT16.bits) + added), cell_limit)
        shown = through(INT16.sigmoid, sums[3]) * through(INT16.tanh, cell, cell_bits)
        hidden = Tensor(result.requantized(shown.node, np.float32(2**-30 / result.scale)))
        return hidden, cell

    xs = _as_int16(projected(0, inputs[0], _INPUT_WEIGHTS, td.concat([inputs[_BIASES[i]] for i in gates])))
    return _recur(node, step, xs, {i: inputs[i] for i in (_HIDDEN, _CELL)})


def _filtered(node: TfliteNode, features: Tensor, filters: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    """An SVDF's filters in time. It appends the features to their history, and sums each unit's `Rank` filters."""
    batch, (count, memory) = features.raw_shape[0], filters.raw_shape
    history = td.concat([td.reshape(state, (batch, count, memory))[..., 1:], features[..., None]], -1)
    node.store(4, history)
    terms = td.reshape(history * filters, (batch, -1, node["Rank"] * memory))
    sums = Tensor(reduce_axes(Fn.ADD, terms.node, [2]))
    return sums if bias is None else sums + bias


@operator("SVDF")
def _svdf(node: TfliteNode, *inputs: Tensor | None) -> Tensor:
    x, weights, filters, bias, state = _reals(node, inputs)
    return node.activated(_filtered(node, linear(x, weights), filters, bias, state))


@quantized("SVDF")
def _quantized_svdf(
    node: TfliteNode, x: Tensor, weights: Tensor, filters: Tensor, bias: Tensor | None, state: Tensor
) -> Tensor:
    """Imports SVDF on integers, for which LiteRT applies no activation but the limits of the output's type."""
    params, kept, result = node.input(0).params, node.input(4).params, node.output.params
    require(kept.dtype == dtypes.int16 and kept.zero == 0, "on integers, its state must be int16 with no zero point")
    sums = _byte_linear(x, params.zero, weights)
    require(is_constant(filters.node), "on integers, its filters must be constant")
    features = _as_int16(_rescaled(sums, params.scale * node.input(1).params.scale / kept.scale))
    sums = _filtered(node, features, td.asarray(constant_array(filters.node), dtypes.int32), bias, state)
    return Tensor(result.requantized(sums.node, kept.scale * node.input(2).params.scale / result.scale))
