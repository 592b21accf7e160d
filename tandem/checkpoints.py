"""Checkpoints: the state of a training run, in one safetensors file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tandem import random
from tandem.compiler.ir.dtypes import FLOAT8, Array
from tandem.compiler.ir.primitives import require
from tandem.errors import FileError, InputError
from tandem.frontend.tensor import is_tracing
from tandem.runtime.runner import host_array
from tandem.support.files import read_tensors, write_container
from tandem.support.transactions import STATE_LOCK, Transaction, uninterrupted

__all__ = ["load_checkpoint", "save_checkpoint"]

_VERSION = 1
_RANDOM = "td.random"
_IN_TRACE = "a checkpoint would be saved or loaded only once, in the trace; do it between calls, or save in a receiver"


def save_checkpoint(path: str | os.PathLike[str], /, **parts: Any) -> None:
    """Stores the random state and each part: the `state_dict` of one that has it, or arrays, numbers and strings."""
    require(not is_tracing(), _IN_TRACE)
    arrays: dict[str, Array] = {}
    parts.setdefault(_RANDOM, random)
    with STATE_LOCK:
        states = {name: x.state_dict() if hasattr(x, "state_dict") else x for name, x in parts.items()}
        tree = {name: _encoded(state, name, arrays) for name, state in states.items()}
    write_container(Path(path), {"format": "checkpoint", "version": _VERSION, "parts": tree}, arrays)


def load_checkpoint(path: str | os.PathLike[str], /, **parts: Any) -> dict[str, Any]:
    """Restores the random state and each of these parts, or nothing if one does not fit. It returns the other parts."""
    require(not is_tracing(), _IN_TRACE)
    header, arrays = read_tensors(path := Path(path), "restore it from a copy")
    if header.get("format") != "checkpoint":
        raise FileError(f"{path} is not a checkpoint")
    if header["version"] > _VERSION:
        raise FileError(f"{path} has checkpoint format {header['version']}, which needs a later Tandem")
    saved = {name: _decoded(tree, arrays) for name, tree in header["parts"].items()}
    for name, part in parts.items():
        require(hasattr(part, "load_state_dict"), f"{name} has no load_state_dict; leave it out, and it is returned")
        if name not in saved:
            raise InputError(f"{path} has no {name!r}; it has {[name for name in saved if name != _RANDOM]}")
    if parts:  # A part does not say which tensors it has, so the transaction covers all.
        Transaction(None).run(lambda: _restore({**parts, _RANDOM: random}, saved))
    else:
        random.load_state_dict(saved[_RANDOM])
    return {name: state for name, state in saved.items() if name not in (*parts, _RANDOM)}


def _restore(parts: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    before = {name: part.state_dict() for name, part in parts.items()}

    def load() -> None:
        loaded = []
        try:
            for name, part in parts.items():
                part.load_state_dict(saved[name])
                loaded.append(name)
        except BaseException:
            for name in loaded:
                parts[name].load_state_dict(before[name])
            raise

    uninterrupted(load)


def _encoded(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """Converts a state to JSON, with a tagged object for each container and array. The arrays go into `arrays`."""
    if isinstance(value, Mapping):
        return {
            "dict": [[_encoded(key, name, arrays), _encoded(x, f"{name}.{key}", arrays)] for key, x in value.items()]
        }
    if isinstance(value, list | tuple):
        items = [_encoded(x, f"{name}.{i}", arrays) for i, x in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, int | float | str | None):
        return value
    require(hasattr(value, "__array__"), f"a checkpoint cannot hold {name}, which is a {type(value).__name__}")
    while name in arrays or name in ("checksum", "__metadata__"):
        name += "_"
    array = np.asarray(host_array(value, name), order="C")
    arrays[name] = array.view(np.uint8) if array.dtype in FLOAT8 else array
    return {"array": [name, str(array.dtype), array.shape]}


def _decoded(tree: Any, arrays: Mapping[str, Array]) -> Any:
    match tree:
        case {"dict": pairs}:
            return {_decoded(key, arrays): _decoded(value, arrays) for key, value in pairs}
        case {"list": items}:
            return [_decoded(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_decoded(item, arrays) for item in items)
        case {"array": [name, dtype, shape]}:  # The checksum covers these, and not the container's own.
            return arrays[name].reshape(-1).view(dtype).reshape(shape)
    return tree
