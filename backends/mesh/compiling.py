"""Partitions a graph over a mesh, and compiles each rank's graph for its device."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from tandem.backends import CHIPS, NUMBERED, get_backend, parse_device
from tandem.backends.chip.link.linker import chip_target
from tandem.backends.chip.runtime import ChipBackend, build_binary
from tandem.backends.chip.runtime.linked import LinkedChips, LinkedProgram
from tandem.backends.mesh.mesh import Mesh
from tandem.backends.mesh.program import MeshProgram
from tandem.backends.mesh.threads import ThreadedGroup
from tandem.backends.protocol import AnyArray, Backend, Options
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph
from tandem.compiler.sharding import partition
from tandem.errors import ConfigError, DeviceError
from tandem.support import progress


def first_device(device: str | None) -> str:
    """Returns the first name in a comma-separated list of devices."""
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
    """Compiles a graph for the devices of a mesh.

    The inputs after the first `arguments` are closed over, and `state` gives the input that each of the last outputs
    replaces.
    """
    names, grid, job = _names(device), mesh.grid, mesh.job
    per_process = grid.size // job.size if job else grid.size
    first_rank, first_local = (per_process * job.rank, per_process * job.local_rank) if job else (0, 0)
    ranks = range(first_rank, first_rank + per_process)
    first = _backend(names, grid.size, first_rank, first_local)
    chip = first if isinstance(first, ChipBackend) else None  # Linked chips run as one machine, and not on threads.
    if profile and not (chip and chip.can_profile):
        raise ConfigError(f"only sim makes a profile of a mesh, and the device is {parse_device(names[0])[0]}")
    if chip and job:
        raise ConfigError("the chips of a mesh are all simulated in one process, without MPI")
    if not chip:
        options = options.for_mesh()
    backends = [_backend(names, grid.size, rank, first_local + i) for i, rank in enumerate(ranks)]
    with progress.task(f"Splitting the model over {grid}"):
        given = len(graph.inputs) if arguments is None else arguments
        parts = partition(graph, grid, options.precision, given, state, chip_target(options) if chip else None)
    ports, results = parts.ports, len(graph.outputs) - len(state)
    if chip:
        chips = LinkedChips.of(grid, parts.graphs, options, build_binary, chip.open_linked)
        chips.profiles = profile
        return LinkedProgram(ports, chips, arguments, results)
    compiled = {rank: (x, x.compile(parts.graphs[rank], options)) for rank, x in zip(ranks, backends, strict=True)}
    return MeshProgram(ports, ThreadedGroup(grid, compiled, job), arguments, results, graph.fingerprint if job else "")


@dataclass(frozen=True)
class OnMesh:
    """A mesh as a `Backend`, for programs that close over no tensors."""

    mesh: Mesh
    name: str
    can_profile = has_device_arrays = False

    @property
    def description(self) -> str:
        return str(self.mesh)

    def compile(self, graph: Graph, options: Options, *, profile: bool = False) -> MeshProgram:
        return compile_on_mesh(graph, self.mesh, self.name, options, profile=profile)

    def place(self, array: Array) -> AnyArray:
        return array.copy()


def _names(device: str | None) -> list[str]:
    names = [name.strip() for name in (device or os.environ.get("TANDEM_DEVICE") or get_backend().name).split(",")]
    if len(names) > 1 and any(parse_device(name)[0] in CHIPS for name in names):
        raise ConfigError(
            f"a mesh has either chips or other devices, and one name stands for all its chips, not {device!r}"
        )
    return names


def _backend(names: list[str], size: int, rank: int, local_rank: int) -> Backend:
    """Opens a rank's device. A family's name stands for its devices in turn, and a numbered name for that one."""
    if len(names) > 1:
        if len(names) != size:
            raise ConfigError(f"{len(names)} devices are named, and the mesh has {size}")
        return get_backend(names[rank])
    if names[0] not in NUMBERED:
        return get_backend(names[0])
    try:
        return get_backend(f"{names[0]}:{local_rank}")
    except DeviceError as error:
        if not local_rank:
            raise
        cure = f"the mesh needs more, or name {names[0]}:0 to put all its parts on that one"
        raise DeviceError(f"{error}; {cure}") from error
