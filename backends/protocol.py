"""The interface between the frontend and a device: `Backend` compiles a graph, and `Executable` runs it."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol, TypeAlias

from tandem.backends.options import Mode as Mode
from tandem.backends.options import Options as Options
from tandem.backends.stats import Stats as Stats
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.signature import Signature, Sizes
from tandem.errors import InputError


class DeviceArray:
    """A handle to a dense array in a device's memory.

    Buffer donation overwrites an array, so it must know who else can read it. Each owner therefore holds a handle of
    its own, from `share`. A subclass whose arrays can be donated counts its handles.
    """

    dtype: DType
    shape: tuple[int, ...]

    def numpy(self) -> Array:
        """Copies the array to the host."""
        raise NotImplementedError  # As an ABC, this class would slow the `isinstance` of every input of every call.

    def share(self) -> "DeviceArray":
        """Returns a handle to the same memory, for another owner."""
        return self

    @property
    def is_shared(self) -> bool:
        """Whether the memory may have another owner than this handle's."""
        return True

    @property
    def identity(self) -> int:
        """A number that all handles to the same memory have in common, for as long as one of them lives."""
        return id(self)


AnyArray: TypeAlias = Array | DeviceArray
"""An array on the host or on a device."""
Donation: TypeAlias = tuple[int, int]
"""The position of an output, and that of the input whose buffer it is written into."""


def to_host(array: AnyArray) -> Array:
    return array.numpy() if isinstance(array, DeviceArray) else array


def share(array: AnyArray) -> AnyArray:
    """Returns the array for another owner. Nothing writes to a host array, so its owners are not counted."""
    return array.share() if isinstance(array, DeviceArray) else array


def identity(array: AnyArray) -> int:
    """Returns a number that is equal for two living arrays only if they are the same memory."""
    return array.identity if isinstance(array, DeviceArray) else id(array)


class Host:
    """The host's side of a running program: infeed, outfeed and a mesh's messages. This base class serves none."""

    def infeed(self, channel: int) -> Sequence[Array]:
        """Takes the next item of an infeed channel, as dense arrays of the channel's types."""
        raise InputError("the program reads a feeder, so it runs only as the function that it was compiled from")

    def peek(self, channel: int, ahead: int, wait: bool) -> Sequence[Array] | None:
        """Returns the item that is `ahead` places past the next one, if it is known, and does not take it.

        `wait` says that the program cannot go on without it.
        """
        return None

    def poll(self) -> None:
        """Raises any exception that a receiver's callback has raised so far."""

    def skip(self, channel: int) -> None:
        """Takes the next item of an infeed channel, which the program already has from `peek`."""
        self.infeed(channel)

    def outfeed(self, channel: int, arrays: Sequence[Array]) -> None:
        """Delivers arrays from an outfeed channel. The host may keep them."""
        raise InputError("the program has a receiver, so it runs only as the function that it was compiled from")

    def send(self, link: int, payload: AnyArray) -> None:
        """Starts to send bytes to another device of a mesh. The host may keep the array."""
        raise NotImplementedError

    def expect(self, link: int, size: int) -> Callable[[], AnyArray]:
        """Posts a receive of `size` bytes over a link, and returns a function that waits for them."""
        raise NotImplementedError


NO_HOST = Host()


class Executable(Protocol):
    """A compiled program."""

    @property
    def signature(self) -> Signature: ...

    @property
    def donations(self) -> Collection[Donation]:
        """The outputs that can be written into an input's buffer, each with such an input."""

    def run(
        self, inputs: Sequence[AnyArray], sizes: Sizes, host: Host = ..., donate: Collection[Donation] = ...
    ) -> tuple[list[AnyArray], Stats]:
        """Runs the program on inputs that fit its signature. The caller owns the outputs.

        `donate` picks from `donations`, with no output or input twice, and gives up those inputs' buffers. They are
        overwritten only after every check of the program has passed, so a call that fails one leaves them intact.
        """


class Backend(Protocol):
    """One device, with its compiler."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def can_profile(self) -> bool:
        """Whether `compile` takes `profile=True`."""

    @property
    def has_device_arrays(self) -> bool:
        """Whether arrays stay in the device's memory between calls, so that `place` saves a copy at each call."""

    def compile(self, graph: Graph, options: Options, *, profile: bool = False) -> Executable:
        """Compiles a graph. With `profile`, the statistics of each run include a profile."""

    def place(self, array: Array) -> AnyArray:
        """Copies an array to where programs on this device read it fastest."""
