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
        model = _parsed(path)
        for tensor, entry in _external_tensors(model):
            entry.value = (file := _data_file(path, entry.value)).name
            load_external_data_for_tensor(tensor, str(file.parent))
    if not model.graph.output or not model.opset_import:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model (it has no graph or no operator set)")
    return model


def data_names(path: Path) -> set[str]:
    """The files below its folder that a model keeps tensors in, also for its constants, subgraphs and functions."""
    with _reading(path):
        return {str(entry.value) for _, entry in _external_tensors(_parsed(path)) if _is_below(entry.value)}


def _parsed(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model ({error})") from error


def _external_tensors(model: onnx.ModelProto) -> list[tuple[onnx.TensorProto, Any]]:
    """Yields each tensor whose data is in another file, with the entry that names that file."""
    tensors = [x for part in (model.graph, *model.functions) for x in _tensors(part) if x.data_location == x.EXTERNAL]
    return [(x, entry) for x in tensors for entry in [y for y in x.external_data if y.key == "location"][-1:]]


def _is_below(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _data_file(model: Path, name: str) -> Path:
    """Finds a data file.

    It must lie in the model's folder, or it and the model must be links into one store of files.
    """
    link, folder = model.parent / name, _real(model.parent)
    file = _real(link)
    is_linked = _is_below(name) and _real(link.parent).is_relative_to(folder) and _share_a_store(model, link)
    if not (file.is_file() and (file.is_relative_to(folder) or is_linked)):
        raise FileError(f"{model} keeps weights in {name!r}, which is not an ordinary file in the model's folder")
    return file


def _share_a_store(model: Path, data: Path) -> bool:
    """Whether two files lie in one hub cache, which links each into REPO/blobs, and on into CACHE/blobs/PREFIX."""
    if not (model.is_symlink() and data.is_symlink()):
        return False
    store, other = (_real((x.parent / x.readlink()).parent) for x in (model, data))
    place = _real(data).parent
    is_shared = store == other and store.name == "blobs" and place.parent == store.parent.parent / "blobs"
    return is_shared or place in (store, _real(model).parent)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yields a message's tensors.

    It checks names too, since protobuf hands over bytes for a string that is not UTF-8.
    """
    if isinstance(message, onnx.TensorProto):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in ("doc_string", "metadata_props"):
            continue
        value = getattr(message, field.name)
        if not isinstance(value, MutableSequence):
            value = [value] if message.HasField(field.name) else []
        for item in value:
            if isinstance(item, bytes):
                raise ValueError(f"the name {item[:40]!r} is not text")
            if not isinstance(item, str):
                yield from _tensors(item)
