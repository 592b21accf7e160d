"""What a backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Signature, Sizes
from tandem.errors import ConfigError, InputError
from tandem.isa.config import PRESETS, ChipConfig
from tandem.profiles import ChipProfile, MeshProfile, Profile

Mode: TypeAlias = Literal["auto", "single", "graph"]
"""How a GPU runs a program: as a single kernel, as a graph of them, or as a cost model finds quicker."""


@dataclass(frozen=True)
class Options:
    precision: DType = dtypes.float32
    chip: ChipConfig = PRESETS["base"]
    mode: Mode = "auto"
    schedules: Callable[[Kernel, Any], Any] | None = None
    """From a GPU kernel and its default schedule to another, or None."""
    tf32: bool = False
    """Whether a float32 matmul may round its operands: to 10 bits on a GPU, and as its array does on the chip."""
    rounds_float64: bool = False
    """Whether the chip takes float64 values that float32 cannot hold. Whoever gives a dtype accepts that."""

    def for_a_part(self) -> "Options":
        """Of a mesh of GPUs."""
        if self.mode == "single":
            raise ConfigError("a single kernel cannot send to another device; choose the mode auto or graph")
        return replace(self, mode="graph")


@dataclass(frozen=True)
class Stats:
    """Figures for the latest call. Those that a device does not have are None."""

    compiles: int = 0
    """Compilations so far, those that the disk cache served included."""
    launches: int = 0
    arena_bytes: int = 0
    live_bytes: int = 0
    cycles: int | None = None
    macs: int | None = None
    utilization: float | None = None
    busy_cycles: dict[str, int] | None = None
    blocked_cycles: dict[str, int] | None = None
    idle_cycles: dict[str, int] | None = None
    """For each unit of the chip. The three add up to `cycles`."""
    dram_read_bytes: int | None = None
    dram_write_bytes: int | None = None
    cause_cycles: dict[str, int] | None = field(default=None, kw_only=True)
    """By the first unit that works in each cycle, or else by what all wait for. They add up to `cycles`."""
    profile: Profile | ChipProfile | MeshProfile | None = None
    """If the program was compiled to make one."""
    weight_bytes: int | None = field(default=None, kw_only=True)
    """On a mesh: the most that one device holds of constants, parameters and optimizer state."""
    sent_bytes: int | None = field(default=None, kw_only=True)
    """On a mesh: over all links."""
    shards: "tuple[Stats, ...] | None" = field(default=None, kw_only=True)
    """On a mesh: those of each device in this process."""


class DeviceArray(ABC):
    """A dense array in a device's memory."""

    dtype: DType
    shape: tuple[int, ...]

    @abstractmethod
    def numpy(self) -> Array: ...


Stored: TypeAlias = Array | DeviceArray


def to_host(array: Stored) -> Array:
    return array.numpy() if isinstance(array, DeviceArray) else array


class Host:
    """The other end of a program's feeders and receivers. This one has none."""

    def feed(self, channel: int) -> Sequence[Array]:
        """Dense arrays of the channel's types."""
        raise InputError("the program reads a feeder, so it runs only as the function that it was compiled from")

    def peek(self, channel: int, ahead: int, wait: bool) -> Sequence[Array] | None:
        """What `feed` would give after so many other calls, if that is known. With `wait`, the program needs it now."""
        return None

    def poll(self) -> None:
        """Raises what a receiver has raised meanwhile."""

    def skip(self, channel: int) -> None:
        """As `feed`, for an item that the program has from `peek`."""
        self.feed(channel)

    def receive(self, channel: int, arrays: Sequence[Array]) -> None:
        """The arrays are the host's to keep."""
        raise InputError("the program has a receiver, so it runs only as the function that it was compiled from")

    def send(self, link: int, parcel: Stored) -> None:
        """Starts some bytes on their way to another device of a mesh. They are the host's to keep."""
        raise NotImplementedError

    def expect(self, link: int, size: int) -> Callable[[], Stored]:
        """Gives a function that waits for the next parcel over a link."""
        raise NotImplementedError


NO_HOST = Host()


class Executable(Protocol):
    @property
    def signature(self) -> Signature: ...

    def run(self, inputs: Sequence[Stored], sizes: Sizes, host: Host = ...) -> tuple[list[Stored], Stats]:
        """The inputs fit the signature. The outputs are the caller's to keep."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    def compile(self, graph: Graph, options: Options) -> Executable: ...

    def place(self, array: Array) -> Stored:
        """A copy of the array, where programs on this device read it fastest."""
