"""Reads an ONNX file, and the files of weights beside it."""

from collections.abc import MutableSequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tandem.errors import FileError


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        _check_names(model.graph)
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model ({error})") from error
    if not model.graph.output or not model.opset_import:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model (it has no graph or no operator set)")
    return model


def _check_names(message: Any) -> None:
    """Where a string is not UTF-8, protobuf raises nothing and hands over bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in ("doc_string", "metadata_props"):
            continue
        value = getattr(message, field.name)
        for item in value if isinstance(value, MutableSequence) else [value] * message.HasField(field.name):
            if isinstance(item, bytes):
                raise ValueError(f"the name {item[:40]!r} is not text")
            if not isinstance(item, str):
                _check_names(item)
