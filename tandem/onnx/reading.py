"""Reads an ONNX file, and the files of weights beside it."""

import os
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import load_external_data_for_tensor

from tandem.errors import FileError


def read_model(path: Path) -> onnx.ModelProto:
    with _reading(path):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        for tensor in [x for part in (model.graph, *model.functions) for x in _tensors(part)]:
            for entry in _locations(tensor):
                entry.value = (file := _data_file(path, entry.value)).name
                load_external_data_for_tensor(tensor, str(file.parent))
    if not model.graph.output or not model.opset_import:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model (it has no graph or no operator set)")
    return model


def data_names(path: Path) -> set[str]:
    """Of the files below its folder that a model keeps its weights in."""
    with _reading(path):
        weights = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    names = {str(entry.value) for tensor in weights for entry in _locations(tensor)}
    return {name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model ({error})") from error


def _locations(tensor: onnx.TensorProto) -> list[Any]:
    """The entry that names its file, if it has one."""
    return [x for x in tensor.external_data if x.key == "location" and tensor.data_location == tensor.EXTERNAL][-1:]


def _data_file(model: Path, name: str) -> Path:
    """In the hub's cache the model and its data are both links, into one other folder."""
    file, folder, target = (Path(os.path.realpath(x)) for x in (model.parent / name, model.parent, model))
    linked = model.is_symlink() and (model.parent / name).is_symlink() and file.parent == target.parent
    if not (file.is_file() and (file.is_relative_to(folder) or linked)):
        raise FileError(f"{model} keeps weights in {name!r}, which is not an ordinary file in the model's folder")
    return file


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """It checks names on its way: where a string is not UTF-8, protobuf raises nothing and hands over bytes."""
    if isinstance(message, onnx.TensorProto):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in ("doc_string", "metadata_props"):
            continue
        value = getattr(message, field.name)
        for item in value if isinstance(value, MutableSequence) else [value] * message.HasField(field.name):
            if isinstance(item, bytes):
                raise ValueError(f"the name {item[:40]!r} is not text")
            if not isinstance(item, str):
                yield from _tensors(item)
