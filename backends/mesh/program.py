"""Runs a sharded program. Its inputs are split into shards, and its outputs stay sharded on their devices."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

from tandem.backends.protocol import NO_HOST, AnyArray, DeviceArray, Donation, Host, Stats, identity, to_host
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.primitives import Known
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.symbolic import evaluate
from tandem.compiler.sharding.grid import Grid
from tandem.compiler.sharding.tilings import Ports, Tiling, assembled, cut, ranks_of

ShardsByRank: TypeAlias = Mapping[int, Sequence[AnyArray]]
"""The shards of the inputs or the outputs, for each rank in this process."""


class DeviceGroup(Protocol):
    """The devices of a mesh, each of which runs its own program."""

    grid: Grid

    @property
    def ranks(self) -> Sequence[int]:
        """The ranks that are in this process."""

    @property
    def home(self) -> Hashable:
        """A key for where the shards lie. Groups with equal keys can use each other's shards."""

    def place(self, rank: int, array: Array) -> AnyArray:
        """Puts a shard on a rank's device."""

    def fetch(self, rank: int, piece: AnyArray | None) -> Array:
        """Copies a shard to the host.

        Every process calls this for the same shards in the same order, though only one holds each.
        """

    def run(self, inputs: ShardsByRank, sizes: Sizes, host: Host, digest: int) -> tuple[ShardsByRank, Stats]:
        """Runs every rank's program.

        All processes must give the same digest, and the statistics include each rank's.
        """


@dataclass(eq=False)
class ShardedArray(DeviceArray):
    """An array whose shards lie on the devices of a mesh."""

    dtype: DType
    shape: tuple[int, ...]
    tiling: Tiling
    pieces: Sequence[AnyArray | None]
    """The shards, with None for those in other processes."""
    group: DeviceGroup
    known: Known

    def numpy(self) -> Array:
        pieces = (partial(self.group.fetch, *pair) for pair in zip(ranks_of(self.tiling), self.pieces, strict=True))
        return assembled(pieces, self.tiling, self.known)()


class MeshProgram:
    """The `Executable` of a mesh."""

    donations: Collection[Donation] = ()

    def __init__(
        self,
        ports: Ports,
        group: DeviceGroup,
        arguments: int | None = None,
        results: int | None = None,
        fingerprint: str = "",
    ) -> None:
        """The inputs after the first `arguments` are closed over, and the outputs after `results` are new state.

        All processes of a job must give the same `fingerprint`, which is that of the graph with its constants.
        """
        self._fingerprint = fingerprint
        self.ports, self.group, self.signature = ports, group, ports.signature
        self._arguments = len(ports.inputs) if arguments is None else arguments
        self._results = len(ports.outputs) if results is None else results
        self._cached: dict[int, tuple[AnyArray, Sequence[AnyArray | None]]] = {}
        """The latest array of each closed-over input, with its shards, so that weights are split only once."""

    def run(
        self, inputs: Sequence[AnyArray], sizes: Sizes, host: Host = NO_HOST, donate: Collection[Donation] = ()
    ) -> tuple[list[AnyArray], Stats]:
        multiprocess = len(self.group.ranks) < self.group.grid.size
        digest = self._digest(inputs) if multiprocess else 0
        pieces, held = self.shard_inputs(inputs, sizes)
        made, stats = self.group.run(pieces, sizes, host, digest)
        left, outputs = {rank: iter(arrays) for rank, arrays in made.items()}, list[AnyArray]()
        for i, (port, tiling) in enumerate(zip(self.signature.outputs, self.ports.outputs, strict=True)):
            parts = [next(left[rank]) if rank in left else None for rank in ranks_of(tiling)]
            output = ShardedArray(
                port.dtype, port.shape_at(sizes), tiling, parts, self.group, partial(evaluate, values=sizes)
            )
            outputs.append(output.numpy() if multiprocess and i < self._results else output)
        return outputs, self.with_weights(stats, held)

    def _digest(self, inputs: Sequence[AnyArray]) -> int:
        """Returns a checksum of the program, the shapes, and the arrays that are new to the mesh."""
        digest = zlib.crc32(repr([self._fingerprint, *(array.shape for array in inputs)]).encode())
        for i, array in enumerate(inputs):
            if not isinstance(array, ShardedArray) and not self._is_cached(i, array):
                digest = zlib.crc32(to_host(array).tobytes(), digest)
        return digest

    def shard_inputs(self, inputs: Sequence[AnyArray], sizes: Sizes) -> tuple[ShardsByRank, Mapping[int, int]]:
        """Shards the inputs, and also returns the bytes of closed-over arrays that each rank holds."""
        pieces, held = {rank: list[AnyArray]() for rank in self.group.ranks}, defaultdict[int, int](int)
        for i, (array, tiling) in enumerate(zip(inputs, self.ports.inputs, strict=True)):
            for rank, piece in zip(ranks_of(tiling), self._pieces(i, array, tiling, sizes), strict=True):
                if piece is not None:
                    pieces[rank].append(piece)
                    if i >= self._arguments:
                        held[rank] += math.prod(piece.shape) * piece.dtype.itemsize
        return pieces, held

    def _pieces(self, i: int, array: AnyArray, tiling: Tiling, sizes: Sizes) -> Sequence[AnyArray | None]:
        is_cached = self._is_cached(i, array)
        _, pieces = self._cached.pop(i, (None, ()))
        if isinstance(array, ShardedArray) and (array.tiling, array.group.home) == (tiling, self.group.home):
            return array.pieces
        if not is_cached:
            arrays = cut(to_host(array), tiling, partial(evaluate, values=sizes))
            placed = zip(ranks_of(tiling), arrays, strict=True)
            pieces = [self.group.place(rank, x) if rank in self.group.ranks else None for rank, x in placed]
        if i >= self._arguments:
            self._cached[i] = array, pieces
        return pieces

    def _is_cached(self, i: int, array: AnyArray) -> bool:
        return i in self._cached and identity(self._cached[i][0]) == identity(array)

    def with_weights(self, stats: Stats, held: Mapping[int, int]) -> Stats:
        """Adds the closed-over arrays to the weight bytes of each rank."""
        shards = zip(self.group.ranks, stats.shards or (), strict=True)
        own = tuple(replace(x, weight_bytes=(x.weight_bytes or 0) + held[rank]) for rank, x in shards)
        return replace(stats, shards=own, weight_bytes=max(x.weight_bytes or 0 for x in own))


def combined_stats(shards: Sequence[Stats]) -> Stats:
    """Combines the statistics of a mesh's devices. The memory figures are those of the fullest device."""
    return Stats(
        launches=sum(x.launches for x in shards),
        arena_bytes=max(x.arena_bytes for x in shards),
        live_bytes=max(x.live_bytes for x in shards),
        sent_bytes=sum(x.sent_bytes or 0 for x in shards),
        shards=tuple(shards),
    )
