"""Gathers, scatters and the other operators that take their indices from tensors."""

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import uniform_value
from tandem.frontend.tensor import Tensor
from tandem.functions.indexing import along
from tandem.functions.shapes import as_axis
from tandem.importers.rearranging import coordinates, reversed_sequences, scattered, scattered_mean
from tandem.onnx.node import OPERATORS, OnnxNode, Operator, operator

_COMBINATIONS = {"none": None, "add": td.add, "mul": td.multiply, "max": td.maximum, "min": td.minimum}

_TABLE: dict[str, Operator] = {
    "GatherElements": lambda node, x, indices: td.gather(x, node.get("axis", 0), indices),
    "NonZero": lambda node, x: td.stack(td.nonzero(x)),
}
OPERATORS.update(_TABLE)


@operator("Compress")
def _compress(node: OnnxNode, x: Tensor, condition: Tensor) -> Tensor:
    return td.take(x, td.nonzero(condition)[0], node.get("axis"))


@operator("Gather")
def _gather(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    axis = as_axis(node.get("axis", 0), x.ndim)
    if indices.ndim == 0 and (position := uniform_value(indices.node)) is not None:
        return x[(slice(None),) * axis + (int(position),)]
    return td.take(x, indices, axis)


@operator("GatherND")
def _gather_nd(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    return x[coordinates(indices, node.get("batch_dims", 0))]


@operator("OneHot")
def _one_hot(node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (classes,), indices = node.sizes(td.astype(depth, dtypes.int64)), td.astype(indices, dtypes.int64)
    chosen = td.where(indices < 0, indices + classes, indices)[..., None] == td.arange(classes)
    return td.moveaxis(td.where(chosen, values[1], values[0]), -1, node.get("axis", -1))


@operator("ReverseSequence")
def _reverse_sequence(node: OnnxNode, x: Tensor, lengths: Tensor) -> Tensor:
    time = node.get("time_axis", 0)
    return reversed_sequences(x, lengths, time, 1 - time)


def _scatter(node: OnnxNode, x: Tensor, key: tuple[Tensor, ...], updates: Tensor) -> Tensor:
    rule = node.get("reduction", "none")
    return scattered_mean(x, key, updates) if rule == "mean" else scattered(x, key, updates, _COMBINATIONS[rule])


@operator("Scatter", "ScatterElements")
def _scatter_elements(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    key = along(indices, as_axis(node.get("axis", 0), x.ndim))
    return _scatter(node, x, key, updates)


@operator("ScatterND")
def _scatter_nd(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _scatter(node, x, coordinates(indices), updates)


@operator("TensorScatter")
def _tensor_scatter(node: OnnxNode, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = node.get("axis", -2)
    cache, update = (td.moveaxis(x, axis, 1) for x in (cache, update))
    places = td.arange(update.raw_shape[1]) + (0 if starts is None else starts[:, None])
    places = places % cache.raw_shape[1] if node.get("mode") == "circular" else places
    return td.moveaxis(td.updated(cache, (td.arange(cache.raw_shape[0])[:, None], places), update), 1, axis)
