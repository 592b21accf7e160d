"""A program on a mesh as its caller sees it: whole arrays go in, and come out in pieces that stay in place."""

import math
import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

from tandem.backends.protocol import NO_HOST, DeviceArray, Host, Stats, Stored, to_host
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.primitives import Known
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.symbolic import evaluate
from tandem.compiler.sharding.grid import Grid
from tandem.compiler.sharding.tilings import Ports, Tiling, assembled, cut, ranks_of

Pieces: TypeAlias = Mapping[int, Sequence[Stored]]
"""The inputs or the outputs of each rank in this process."""


class Crew(Protocol):
    """The devices that run the parts."""

    grid: Grid

    @property
    def ranks(self) -> Sequence[int]:
        """Those in this process."""

    @property
    def home(self) -> Hashable:
        """Crews with an equal one can use each other's pieces."""

    def place(self, rank: int, array: Array) -> Stored: ...

    def fetch(self, rank: int, piece: Stored | None) -> Array:
        """Every process calls this for the same pieces in the same order, though only one has each."""

    def run(self, inputs: Pieces, sizes: Sizes, host: Host, digest: int) -> tuple[Pieces, Stats]:
        """All processes must give one digest. The statistics have those of the shards."""


@dataclass(eq=False)
class Sharded(DeviceArray):
    dtype: DType
    shape: tuple[int, ...]
    tiling: Tiling
    pieces: Sequence[Stored | None]
    """None for those in other processes."""
    crew: Crew
    known: Known

    def numpy(self) -> Array:
        pieces = (partial(self.crew.fetch, *pair) for pair in zip(ranks_of(self.tiling), self.pieces, strict=True))
        return assembled(pieces, self.tiling, self.known)()


class MeshProgram:
    def __init__(
        self, ports: Ports, crew: Crew, arguments: int | None = None, results: int | None = None, fingerprint: str = ""
    ) -> None:
        """The inputs after `arguments` are closed over, and the outputs after `results` replace inputs.

        All processes of a job must give the same `fingerprint`, which is that of the graph with its constants.
        """
        self._fingerprint = fingerprint
        self.ports, self.crew, self.signature = ports, crew, ports.signature
        self._arguments = len(ports.inputs) if arguments is None else arguments
        self._results = len(ports.outputs) if results is None else results
        self._kept: dict[int, tuple[Stored, Sequence[Stored | None]]] = {}
        """The pieces of each array that is closed over, which never changes, for as long as it is the one given."""

    def run(self, inputs: Sequence[Stored], sizes: Sizes, host: Host = NO_HOST) -> tuple[list[Stored], Stats]:
        shared = len(self.crew.ranks) < self.crew.grid.size
        digest = self._digest(inputs) if shared else 0
        pieces, held = self.spread(inputs, sizes)
        made, stats = self.crew.run(pieces, sizes, host, digest)
        left, outputs = {rank: iter(arrays) for rank, arrays in made.items()}, list[Stored]()
        for i, (port, tiling) in enumerate(zip(self.signature.outputs, self.ports.outputs, strict=True)):
            parts = [next(left[rank]) if rank in left else None for rank in ranks_of(tiling)]
            output = Sharded(
                port.dtype, port.shape_at(sizes), tiling, parts, self.crew, partial(evaluate, values=sizes)
            )
            outputs.append(output.numpy() if shared and i < self._results else output)
        return outputs, self.with_weights(stats, held)

    def _digest(self, inputs: Sequence[Stored]) -> int:
        """A checksum of the program, the shapes, and the arrays that are new to the mesh."""
        digest = zlib.crc32(repr([self._fingerprint, *(array.shape for array in inputs)]).encode())
        for i, array in enumerate(inputs):
            if not isinstance(array, Sharded) and array is not self._kept.get(i, (None,))[0]:
                digest = zlib.crc32(to_host(array).tobytes(), digest)
        return digest

    def spread(self, inputs: Sequence[Stored], sizes: Sizes) -> tuple[Pieces, Mapping[int, int]]:
        """Also gives the bytes that each rank has of what is closed over."""
        pieces, held = {rank: list[Stored]() for rank in self.crew.ranks}, defaultdict[int, int](int)
        for i, (array, tiling) in enumerate(zip(inputs, self.ports.inputs, strict=True)):
            for rank, piece in zip(ranks_of(tiling), self._pieces(i, array, tiling, sizes), strict=True):
                if piece is not None:
                    pieces[rank].append(piece)
                    held[rank] += math.prod(piece.shape) * piece.dtype.itemsize * (i >= self._arguments)
        return pieces, held

    def _pieces(self, i: int, array: Stored, tiling: Tiling, sizes: Sizes) -> Sequence[Stored | None]:
        kept, pieces = self._kept.pop(i, (None, ()))
        if isinstance(array, Sharded) and (array.tiling, array.crew.home) == (tiling, self.crew.home):
            return array.pieces
        if kept is not array:
            arrays = cut(to_host(array), tiling, partial(evaluate, values=sizes))
            placed = zip(ranks_of(tiling), arrays, strict=True)
            pieces = [self.crew.place(rank, x) if rank in self.crew.ranks else None for rank, x in placed]
        if i >= self._arguments:
            self._kept[i] = array, pieces
        return pieces

    def with_weights(self, stats: Stats, held: Mapping[int, int]) -> Stats:
        shards = zip(self.crew.ranks, stats.shards or (), strict=True)
        own = tuple(replace(x, weight_bytes=(x.weight_bytes or 0) + held[rank]) for rank, x in shards)
        return replace(stats, shards=own, weight_bytes=max(x.weight_bytes or 0 for x in own))


def together(shards: Sequence[Stats]) -> Stats:
    """Memory is that of the fullest device."""
    return Stats(
        launches=sum(x.launches for x in shards),
        arena_bytes=max(x.arena_bytes for x in shards),
        live_bytes=max(x.live_bytes for x in shards),
        sent_bytes=sum(x.sent_bytes or 0 for x in shards),
        shards=tuple(shards),
    )
