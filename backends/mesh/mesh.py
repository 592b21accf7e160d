"""`td.Mesh`: the grid of devices that a program is sharded over."""

import math
import re
from typing import TYPE_CHECKING, Any

from tandem.compiler.sharding.grid import PIPELINE, PLANS, Grid
from tandem.errors import ConfigError

if TYPE_CHECKING:
    from tandem.backends.mesh.mpi import Job

MAX_DEVICES = 256
MAX_AXES = 3
MAX_MICRO_BATCHES = 256


class Mesh:
    """Devices in a grid with named axes, such as `Mesh(data=2, tensor=4)`.

    An axis named data, tensor or pipeline brings that plan, and any axis splits what `td.shard` says. The batch is cut
    into `micro_batches`, by default one for each stage of a pipeline. With `comm`, a communicator of mpi4py, its
    processes each take an equal share of the devices, and all must make the same calls.
    """

    def __init__(self, *unnamed: object, micro_batches: int | None = None, comm: Any = None, **axes: int) -> None:
        if unnamed:
            raise ConfigError("a mesh's axes have names, as in td.Mesh(data=4) or td.Mesh(tensor=2, pipeline=2)")
        self.axes, self.comm = axes, comm
        for name, count in (axes | {"micro_batches": 1 if micro_batches is None else micro_batches}).items():
            if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
                raise ConfigError(f"a mesh's {name} must be a positive integer, not {count!r}")
        rings = tuple((name, int(length)) for name, length in axes.items() if length > 1)
        self.grid = Grid(rings, int(micro_batches or axes.get(PIPELINE, 1)))
        for count, most, what in (
            (math.prod(axes.values()), MAX_DEVICES, "devices"),
            (len(rings), MAX_AXES, "axes"),
            (self.grid.micro_batches, MAX_MICRO_BATCHES, "micro-batches"),
        ):
            if count > most:
                raise ConfigError(f"a mesh has at most {most} {what}, not {count}")
        if comm is not None and not hasattr(comm, "Get_size"):
            raise ConfigError(f"comm is a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}")
        if comm is not None and self.size % comm.Get_size():
            raise ConfigError(f"{comm.Get_size()} processes cannot share a mesh of {self.size} devices equally")
        self.job: Job | None = None
        if comm is not None:
            from tandem.backends.mesh import mpi

            self.job = mpi.job_of(comm)

    @staticmethod
    def parse(lengths: str, plans: str | None, micro_batches: int | None = None, comm: Any = None) -> "Mesh":
        """Reads a mesh as the command line writes it: "4" and "tensor", or "2x4" and "data+tensor"."""
        if not re.fullmatch(r"[0-9]{1,9}([x×][0-9]{1,9})*", lengths):
            raise ConfigError(f"a mesh is a number of devices for each plan, such as 4 or 2x4, not {lengths!r}")
        counts, names = list(map(int, re.split("[x×]", lengths))), re.split("[+,]", plans) if plans else []
        if counts == [1] and not names:
            return Mesh(micro_batches=micro_batches, comm=comm)
        if not set(names) <= set(PLANS) or len(set(names)) != len(names):
            raise ConfigError(f"the plans are {', '.join(PLANS)}, alone or as in data+tensor, not {plans!r}")
        if len(names) != len(counts):
            raise ConfigError(
                f"mesh {lengths} needs exactly one plan for each axis, as in --mesh 2x4 --shard data+tensor"
            )
        return Mesh(**dict(zip(names, counts, strict=True)), micro_batches=micro_batches, comm=comm)

    @property
    def size(self) -> int:
        return self.grid.size

    def __repr__(self) -> str:
        settings = self.axes | {"micro_batches": self.grid.micro_batches}
        return f"Mesh({', '.join(f'{name}={count}' for name, count in settings.items())})"
