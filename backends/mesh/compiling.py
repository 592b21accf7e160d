"""Splits a graph over a mesh, and compiles each part for its device."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from tandem.backends import CHIPS, get_backend, parse_device
from tandem.backends.chip.runtime import ChipBackend, build_binary
from tandem.backends.chip.runtime.linked import LinkedChips, LinkedProgram
from tandem.backends.mesh.mesh import Mesh
from tandem.backends.mesh.program import MeshProgram
from tandem.backends.mesh.threads import Threads
from tandem.backends.protocol import Backend, Options, Stored
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph
from tandem.compiler.sharding import partition
from tandem.errors import ConfigError, DeviceError
from tandem.support import progress


def first_device(device: str | None) -> str:
    """Of a list with commas."""
    return _names(device)[0]


def compile_on_mesh(
    graph: Graph,
    mesh: Mesh,
    device: str | None,
    options: Options,
    *,
    profile: bool = False,
    arguments: int | None = None,
    state: Mapping[int, int] = {},
) -> MeshProgram:
    """The inputs after `arguments` are closed over. `state` gives the input that each of the last outputs replaces."""
    names, grid, job = _names(device), mesh.grid, mesh.job
    family = parse_device(names[0])[0]
    if profile and family != "sim":
        raise ConfigError(f"only sim makes a profile of a mesh, and the device is {family}")
    if family in CHIPS and mesh.comm is not None:
        raise ConfigError("the chips of a mesh are all simulated in one process, without MPI")
    options = options if family in CHIPS else options.for_a_part()
    share = grid.size // (job.size if job else 1)
    ranks = range(first := share * job.rank if job else 0, first + share)
    backends = [
        _backend(names, grid.size, rank, share * job.local_rank + i if job else i) for i, rank in enumerate(ranks)
    ]
    with progress.task(f"Splitting the model over {grid}"):
        parts = partition(graph, grid, options.precision, len(graph.inputs) if arguments is None else arguments, state)
    ports, results = parts.ports, len(graph.outputs) - len(state)
    if isinstance(backends[0], ChipBackend):
        chips = LinkedChips.of(grid, parts.graphs, options, build_binary, backends[0].open_linked)
        chips.profiles = profile
        return LinkedProgram(ports, chips, arguments, results)
    compiled = {rank: (x, x.compile(parts.graphs[rank], options)) for rank, x in zip(ranks, backends, strict=True)}
    return MeshProgram(ports, Threads(grid, compiled, job), arguments, results, graph.fingerprint if job else "")


@dataclass(frozen=True)
class OnMesh:
    """A `Backend`, for programs that close over nothing."""

    mesh: Mesh
    name: str

    @property
    def description(self) -> str:
        return str(self.mesh)

    def compile(self, graph: Graph, options: Options) -> MeshProgram:
        return compile_on_mesh(graph, self.mesh, self.name, options)

    def place(self, array: Array) -> Stored:
        return array.copy()


def _names(device: str | None) -> list[str]:
    names = [name.strip() for name in (device or os.environ.get("TANDEM_DEVICE") or get_backend().name).split(",")]
    if len(names) > 1 and any(parse_device(name)[0] in CHIPS for name in names):
        raise ConfigError(
            f"a mesh has either chips or other devices, and one name stands for all its chips, not {device!r}"
        )
    return names


def _backend(names: list[str], size: int, rank: int, on_machine: int) -> Backend:
    """A family's name stands for its devices in turn, and a name with a number for that one device."""
    if len(names) > 1:
        if len(names) != size:
            raise ConfigError(f"{len(names)} devices are named, and the mesh has {size}")
        return get_backend(names[rank])
    if names[0] not in ("cuda", "opencl"):
        return get_backend(names[0])
    try:
        return get_backend(f"{names[0]}:{on_machine}")
    except DeviceError as error:
        cure = f"; the mesh needs more, or name {names[0]}:0 to put all its parts on that one"
        raise DeviceError(f"{error}{cure * bool(on_machine)}") from error
