"""Reads and writes the command line's files of arrays, and makes seeded inputs where there is no file."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
import safetensors.numpy

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.primitives import Cast, Gather, Input, View
from tandem.compiler.ir.signature import Signature
from tandem.compiler.ir.symbolic import Symbol, vmin
from tandem.errors import FileError, InputError
from tandem.support.files import write_atomically

SEEDED_LEADING_SIZE, SEEDED_SIZE = 1, 128
"""The size of a leading axis and of any other in seeded inputs, as near as the dimension's range allows."""


UNNAMED = ""
"""The name of an array that is alone in its file."""
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
    AttributeError,
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


def _members(archive: zipfile.ZipFile) -> dict[str, IO[bytes]]:
    names = (name for name in archive.namelist() if name.endswith(".npy") and "__MACOSX/" not in name)
    return {name[:-4]: archive.open(name) for name in names}


def _read_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        return {name: np.lib.format.read_array(file, allow_pickle=False) for name, file in _members(archive).items()}


def _read_npy(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        return {UNNAMED: np.lib.format.read_array(file, allow_pickle=False)}


def _read_json(path: Path) -> dict[str, Array]:
    content = json.loads(path.read_bytes())
    return {name: np.array(x) for name, x in (content if isinstance(content, dict) else {UNNAMED: content}).items()}


_FORMATS: dict[str, tuple[Callable[[Path], dict[str, Array]], str]] = {
    ".npz": (_read_npz, "an .npz file of numeric arrays, as numpy.savez writes"),
    ".npy": (_read_npy, "an .npy file of a numeric array, as numpy.save writes"),
    ".json": (_read_json, "JSON with a list of numbers, or of equal lists, for each input"),
    ".safetensors": (safetensors.numpy.load_file, "a safetensors file"),
}
_STACKED = "calibration takes one array for each input, with the samples stacked along a new first axis"
_KNOWN = f"inputs may be in {', '.join(_FORMATS)} files"


@contextmanager
def _reading(path: Path, kind: str, hint: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise FileError(f"{path} is not {kind} ({error}); {hint}") from error


def read_arrays(path: Path) -> dict[str, Array]:
    """Reads a file in the format that its suffix names, or else as .npz."""
    read, kind = _FORMATS.get(path.suffix.lower(), _FORMATS[".npz"])
    with _reading(path, kind, _KNOWN):
        arrays = read(path)
    if not arrays:
        raise FileError(f"{path} holds no arrays; {_KNOWN}")
    return arrays


@dataclass(frozen=True)
class StackedSamples:
    """The samples in an .npz file whose arrays are stacked along a new first axis. They are read one at a time."""

    path: Path

    def __iter__(self) -> Iterator[dict[str, Array]]:
        with _reading(self.path, _FORMATS[".npz"][1], _STACKED), zipfile.ZipFile(self.path) as archive:
            stacks = {name: _unstacked(file) for name, file in _members(archive).items()}
            counts = {name: count for name, (count, _) in stacks.items()}
            if len(set(counts.values())) > 1:
                raise FileError(f"{self.path} has different numbers of samples for its inputs, {counts}; {_STACKED}")
            for arrays in zip(*(rows for _, rows in stacks.values()), strict=True):
                yield dict(zip(stacks, arrays, strict=True))


def _unstacked(file: IO[bytes]) -> tuple[int, Iterable[Array]]:
    """The length of the first axis of an .npy file, and the arrays along it."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(file)
        if shape and not is_transposed and not dtype.hasobject:
            size = math.prod(shape[1:]) * dtype.itemsize
            return shape[0], (np.frombuffer(file.read(size), dtype).reshape(shape[1:]) for _ in range(shape[0]))
    file.seek(0)
    return len(whole := np.lib.format.read_array(file, allow_pickle=False)), whole


def check_output_name(path: Path) -> None:
    if path.suffix.lower() in _FORMATS.keys() - {".npz"}:
        raise FileError(f"cannot write {path}: outputs are written as .npz")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. That format has no bfloat16 or 8-bit floats, so those are widened to float32."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                foreign = array.dtype in (dtypes.bfloat16, *dtypes.FLOAT8)
                np.lib.format.write_array(member, array.astype(np.float32) if foreign else array)
    write_atomically(path, data.getvalue())


def seeded_inputs(
    signature: Signature, sizes: Mapping[str, int], limits: Mapping[str, int] | None = None
) -> dict[str, Array]:
    """Makes inputs for a model.

    Floats are standard normal. An integer is below its limit, or else is 0 or 1, which suits masks and any table.
    """
    if unknown := sorted(sizes.keys() - {dim.name for dim in signature.dims}):
        known = [dim.name for dim in signature.dims]
        raise InputError(f"the model has no dynamic dimension {unknown[0]!r}; it has {known or 'none'}")
    leading = {port.shape[0] for port in signature.inputs if port.shape}
    chosen: dict[Symbol, int] = {}
    for dim in signature.dims:
        usual = SEEDED_LEADING_SIZE if dim in leading else SEEDED_SIZE
        chosen[dim] = sizes.get(dim.name, min(max(usual, dim.min), dim.max))
    signature.bind([port.shape_at(chosen) for port in signature.inputs])
    generator = np.random.default_rng(0)
    inputs = {}
    for port in signature.inputs:
        shape, limit = port.shape_at(chosen), (limits or {}).get(port.name, 2)
        real = port.dtype in dtypes.FLOATS
        values = generator.standard_normal(shape) if real else generator.integers(limit, size=shape)
        inputs[port.name] = np.asarray(values).astype(port.dtype)
    return inputs


def index_limits(graph: Graph) -> dict[str, int]:
    """Returns, for each input that indexes tables, the length of the shortest."""
    limits: dict[str, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Gather):
            table, indices = node.inputs
            while isinstance(indices.op, View | Cast):
                (indices,) = indices.inputs
            if isinstance(indices.op, Input):
                length = max(vmin(table.shape[node.op.axis]), 1)
                limits[indices.op.name] = min(limits.get(indices.op.name, length), length)
    return limits
