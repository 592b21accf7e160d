"""Slices, gathers and the other operators that take their indices from tensors."""

from typing import Any

from tandem import functions as td
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import vmax
from tandem.frontend.tensor import Tensor
from tandem.functions.indexing import along, slice_axis
from tandem.functions.shapes import as_axis
from tandem.importers.rearranging import coordinates, reversed_sequences
from tandem.tflite.node import TfliteNode, any_type, operator


@any_type("SLICE")
def _slice(node: TfliteNode, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    for axis, first, length in zip(range(x.ndim), node.elements(begin), node.elements(size), strict=True):
        if isinstance(length, Tensor):
            x = slice_axis(x, axis, slice(first, td.where(length < 0, x.raw_shape[axis], length + first)))
        else:
            x = slice_axis(x, axis, slice(first, None)) if length == -1 else td.narrow(x, axis, first, length)
    return x


@any_type("STRIDED_SLICE")
def _strided_slice(node: TfliteNode, x: Tensor, begin: Tensor, end: Tensor, steps: Tensor) -> Tensor:
    key: list[Any] = []
    for i, (first, last, step) in enumerate(
        zip(node.elements(begin), node.elements(end), node.ints(steps), strict=True)
    ):
        masks = {name for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis") if node[f"{name}Mask"] >> i & 1}
        if "Ellipsis" in masks:
            key.append(...)
        elif "NewAxis" in masks:
            key.append(None)
        elif "ShrinkAxis" in masks:
            key.append(0 if "Begin" in masks else first)
        else:
            last = first + last if node["Offset"] else last
            key.append(slice(None if "Begin" in masks else first, None if "End" in masks else last, step))
    return x[tuple(key)]


@any_type("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(node: TfliteNode, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """Imports DYNAMIC_UPDATE_SLICE, which moves the update to lie inside the tensor."""
    places = [
        td.reshape(td.arange(length) + td.clip(start, 0, size - length), (length,) + (1,) * (x.ndim - 1 - axis))
        for axis, (start, size, length) in enumerate(
            zip(node.elements(starts), x.raw_shape, update.raw_shape, strict=True)
        )
    ]
    return td.updated(x, tuple(places), update)


@any_type("GATHER")
def _gather(node: TfliteNode, x: Tensor, indices: Tensor) -> Tensor:
    axis, batch = as_axis(node["Axis"], x.ndim), node["BatchDims"]
    if not (batch := batch + indices.ndim if batch < 0 else batch):
        return td.take(x, indices, axis)
    require(0 < batch <= min(axis, indices.ndim), f"it cannot have {batch} batch axes")
    found = td.moveaxis(x, axis, batch)[(*along(indices, indices.ndim)[:batch], indices)]
    between = range(indices.ndim, indices.ndim + axis - batch)
    return td.permute_dims(
        found, [*range(batch), *between, *range(batch, indices.ndim), *range(between.stop, found.ndim)]
    )


@any_type("GATHER_ND")
def _gather_nd(node: TfliteNode, x: Tensor, indices: Tensor) -> Tensor:
    require(vmax(indices.raw_shape[-1]) <= x.ndim, f"{indices.type} has too many coordinates for {x.type}")
    return x[coordinates(indices)]


@any_type("EMBEDDING_LOOKUP")
def _embedding_lookup(node: TfliteNode, indices: Tensor, table: Tensor) -> Tensor:
    return td.take(table if table.dtype == node.output.dtype else node.real(1, table), indices, 0)


@operator("ONE_HOT")
def _one_hot(node: TfliteNode, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    (classes,) = node.sizes(depth)
    return td.moveaxis(
        td.where(indices[..., None] == td.arange(classes, dtype=indices.dtype), on, off), -1, node["Axis"]
    )


@any_type("REVERSE_SEQUENCE")
def _reverse_sequence(node: TfliteNode, x: Tensor, lengths: Tensor) -> Tensor:
    return reversed_sequences(x, lengths, node["SeqDim"], node["BatchDim"])
