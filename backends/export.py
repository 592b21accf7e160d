"""Exports the generated sources as files, for reading or for a host program of one's own. It needs no device."""

import json
from dataclasses import replace
from pathlib import Path

from tandem.backends import get_backend, parse_device
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.dialect import Dialect
from tandem.backends.gpu.module import generate
from tandem.backends.gpu.runtime import Device
from tandem.backends.opencl.dialect import OpenCL
from tandem.backends.protocol import Mode, Options
from tandem.backends.records import encode
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.graph import Graph
from tandem.compiler.sharding import partition
from tandem.compiler.sharding.grid import Grid
from tandem.errors import ConfigError, DeviceError
from tandem.support.files import make_folder, write_atomically

_TYPICAL: dict[str, tuple[Dialect, str]] = {"cuda": (Cuda(), "an H100"), "opencl": (OpenCL(), "any OpenCL GPU")}


def dialect_for(device: str) -> tuple[Dialect, str]:
    """The dialect that the device would run, or a typical one of its family if it is absent, and whose it is."""
    family, _ = parse_device(device)
    if family not in _TYPICAL:
        raise ConfigError(f"{device} has no compiled form; compile for sim, {' or '.join(_TYPICAL)}")
    try:
        backend = get_backend(device)
    except DeviceError:
        if device != family:
            raise
        return _TYPICAL[family]
    assert isinstance(backend, Device)
    return backend.dialect, backend.description


def export_sources(graph: Graph, dialect: Dialect, precision: DType, folder: Path, mode: Mode = "graph") -> list[Path]:
    """Writes the kernels, the weights, and the launches with their sizes and offsets."""
    manifest, weights = generate(graph, dialect, precision, mode)
    bare = (replace(f, variants=tuple(replace(v, source="") for v in f.variants)) for f in manifest.functions)
    launches = json.dumps(encode(replace(manifest, prelude="", functions=tuple(bare))), indent=1)
    contents = {
        folder / "weights.bin": weights,
        folder / "launches.json": launches.encode(),
        folder / f"kernels{dialect.suffix}": manifest.source.encode(),
    }
    make_folder(folder)
    for path, data in contents.items():
        write_atomically(path, data)
    return list(contents)


def export_parts(graph: Graph, grid: Grid, dialect: Dialect, options: Options, folder: Path) -> list[Path]:
    """Writes a folder of sources for each device of a mesh, and how the inputs and outputs are sharded."""
    options = options.for_mesh()
    parts = partition(graph, grid, options.precision, len(graph.inputs), {})
    written = [
        x
        for i, part in enumerate(parts.graphs)
        for x in export_sources(part, dialect, options.precision, folder / str(i))
    ]
    write_atomically(folder / "mesh.json", json.dumps({"axes": grid.axes, **encode(parts.ports)}, indent=1).encode())
    return [*written, folder / "mesh.json"]
