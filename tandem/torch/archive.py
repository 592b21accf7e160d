"""Reads a .pt2 archive: its JSON graph and its raw weights. Nothing in it is unpickled or evaluated."""

import json
import math
import mmap
import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.primitives import Constant
from tandem.errors import FileError, ModelError
from tandem.importers.building import check_shape
from tandem.torch.values import element_type

MOST_JSON_BYTES = 256 << 20
_TYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"
_TYPES = dict(enumerate(_TYPE_NAMES.split(), 1)) | {28: "uint16", 34: "uint32", 35: "uint64"}
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ArithmeticError,
    AttributeError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
)


def scalar_type(code: int) -> torch.dtype:
    if code not in _TYPES:
        raise ModelError(f"the model has PyTorch's element type number {code}, which Tandem does not support")
    dtype: torch.dtype = getattr(torch, _TYPES[code])
    return dtype


@contextmanager
def opened(path: Path) -> Iterator["Archive"]:
    """Opens an archive. Inside the block, anything that does not fit the format is an error that names the file."""
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise FileError(f"{path} is truncated, corrupt or not from torch.export.save ({error!r})") from error


class _Mapped(Constant):
    """A weight that is in memory only while it is used."""

    def __init__(self, view: Callable[[], Array]) -> None:
        self._view = view

    @property
    def array(self) -> Array:  # type: ignore[override]
        return self._view()


class Archive:
    """An open archive. Its weights are copied to a temporary file, since it may be compressed or be written again."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._root = file, file.namelist()[0].partition("/")[0]
        programs = [x for x in file.namelist() if x.startswith(f"{self._root}/models/") and x.endswith(".json")]
        if len(programs) != 1:
            raise ModelError(f"the archive has {len(programs)} programs of torch.export.save, and must have one")
        self._name = Path(programs[0]).stem
        self.program = self._json(f"models/{self._name}.json")
        if (version := self.program["schema_version"]["major"]) != 8:
            raise ModelError(f"the archive's format is version {version}, and Tandem reads 8; export it again")
        self._entries = {
            name: (folder, entry)
            for folder in ("weights", "constants")
            for name, entry in self._entries_in(folder).items()
        }
        if pickled := [name for name, (_, entry) in self._entries.items() if entry["use_pickle"]]:
            raise ModelError(f"{pickled[0]!r} is pickled, and Tandem reads only plain tensors")
        self._extents: dict[str, tuple[int, int]] = {}
        self._copies = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copies.close)

    def _entries_in(self, folder: str) -> Any:
        if f"{self._root}/data/{folder}/{self._name}.pt" in self._file.namelist():
            raise ModelError(f"the archive's {folder} are pickled; export it again with PyTorch 2.9 or later")
        return self._json(f"data/{folder}/{self._name}_{folder}_config.json")["config"]

    def _json(self, name: str) -> Any:
        if self._file.getinfo(f"{self._root}/{name}").file_size > MOST_JSON_BYTES:
            raise ModelError(f"the archive's {name} is over the limit of {MOST_JSON_BYTES >> 20} MiB")
        return json.loads(self._file.read(f"{self._root}/{name}"))

    def weight(self, name: str) -> Constant:
        """Returns a weight as a view of its storage, which tied weights share.

        Making the view checks that it lies inside.
        """
        folder, entry = self._entries[name]
        meta, member = entry["tensor_meta"], f"{self._root}/data/{folder}/{entry['path_name']}"
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        dtype = element_type(scalar_type(meta["dtype"]))
        check_shape(shape, f"weight {name!r}")
        if not math.prod(shape):
            return Constant(np.zeros(shape, dtype))
        if member not in self._extents:
            self._extents[member] = self._copy(member)
        (start, length), offset = self._extents[member], meta["storage_offset"]["as_int"] * dtype.itemsize

        def view() -> Array:
            storage = mmap.mmap(self._copies.fileno(), length, access=mmap.ACCESS_READ, offset=start)
            return np.ndarray(shape, dtype, storage, offset, [x * dtype.itemsize for x in strides])

        return _Mapped(view) if view().flags.c_contiguous else Constant(view())

    def aliases(self, name: str) -> list[str]:
        """The other weights whose elements may lie where some of this one's do."""
        member, start, end = self._span(name)
        spans = {other: self._span(other) for other in self._entries if other != name}
        return [
            other for other, (own, low, high) in spans.items() if own == member and max(low, start) < min(high, end)
        ]

    def _span(self, name: str) -> tuple[tuple[str, str], int, int]:
        """A weight's storage, and the bytes of it from the first element to past the last."""
        folder, entry = self._entries[name]
        meta = entry["tensor_meta"]
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
        start, itemsize = meta["storage_offset"]["as_int"], scalar_type(meta["dtype"]).itemsize
        return (folder, entry["path_name"]), start * itemsize, (start + count) * itemsize

    def _copy(self, member: str) -> tuple[int, int]:
        """Copies an entry to the temporary file, and returns its start and its length there."""
        start = self._copies.seek(-self._copies.tell() % mmap.ALLOCATIONGRANULARITY, os.SEEK_CUR)
        with self._file.open(member) as source:
            shutil.copyfileobj(source, self._copies)
        self._copies.flush()
        if self._copies.tell() == start:
            raise ValueError(f"{member} is empty")
        return start, self._copies.tell() - start
