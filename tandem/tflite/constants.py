"""Decodes a TFLite file's constant tensors, which may be packed in 4 bits or sparse."""

from math import prod

import numpy as np

from tandem.compiler.ir.dtypes import Array
from tandem.errors import ModelError
from tandem.importers.building import check_shape
from tandem.tflite.schema import Sparsity, TensorInfo

_MOST_SPARSITY, _ALWAYS_DENSIFIED = 256, 1 << 16
"""A sparse tensor may have so many elements for each byte that it stores, and so many more."""


def constant_value(info: TensorInfo) -> Array:
    check_shape(info.shape, f"tensor {info.name!r}")
    data, count = np.zeros(0, np.uint8) if info.data is None else info.data, prod(info.shape)
    if info.sparsity is None:
        return _elements(info, data, count).reshape(info.shape)
    try:
        if count > _MOST_SPARSITY * data.size + _ALWAYS_DENSIFIED:
            raise ValueError(f"{data.size:,} bytes cannot hold shape {list(info.shape)}")
        places = _coordinates(info.sparsity, info.shape)
        dense = np.zeros(info.shape, info.dtype)
        dense[places] = _elements(info, data, len(places[0]))
    except (IndexError, ValueError) as error:
        raise ModelError(f"sparse tensor {info.name!r} is corrupt: {error}") from error
    return dense


def _elements(info: TensorInfo, data: Array, count: int) -> Array:
    is_packed = info.type_name == "INT4"
    needed = (count + 1) // 2 if is_packed else count * info.dtype.itemsize
    if data.size != needed:
        raise ModelError(f"tensor {info.name!r} is corrupt: it has {data.size:,} bytes, and needs {needed:,}")
    if is_packed:
        return np.asarray(np.stack([data << 4, data], -1).view(np.int8).reshape(-1)[:count] >> 4)
    return np.asarray(data != 0) if info.type_name == "BOOL" else np.require(data.view(info.dtype), requirements="A")


def _coordinates(sparsity: Sparsity, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """For each axis, the index of every stored element."""
    columns: dict[int, Array] = {}
    count = 1
    if sorted(sparsity.order) != list(range(len(shape) + len(sparsity.blocked))):
        raise ValueError("its levels are not its axes")
    for axis, level in zip(sparsity.order, sparsity.levels, strict=True):
        if isinstance(level, int):
            if not 0 <= count * level <= prod(shape):
                raise ValueError("a level is larger than the tensor")
            lengths, indices = np.full(count, level), np.tile(np.arange(level), count)
        else:
            lengths, indices = np.diff(level[0]), level[1]
            if len(lengths) != count or lengths.sum() != len(indices) or (lengths < 0).any():
                raise ValueError("its segments do not match its indices")
        columns = {other: np.repeat(column, lengths) for other, column in columns.items()} | {axis: indices}
        count = len(indices)
    for inner, axis in enumerate(sparsity.blocked, len(shape)):
        if not isinstance(size := sparsity.levels[sparsity.order.index(inner)], int) or not 0 <= axis < len(shape):
            raise ValueError("its blocks are not dense parts of its axes")
        columns[axis] = columns[axis] * size + columns[inner]
    return tuple(columns[axis] for axis in range(len(shape)))
