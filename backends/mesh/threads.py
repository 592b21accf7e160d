"""The parts of a program on GPUs: a thread drives each, and hands parcels to the others or to another process."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tandem.backends.mesh.program import Pieces, together
from tandem.backends.mesh.transport import Transport
from tandem.backends.protocol import Backend, Executable, Host, Stats, Stored, to_host
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.sharding.grid import Grid

if TYPE_CHECKING:
    from tandem.backends.mesh.mpi import Job


class Threads:
    """A `Crew`."""

    def __init__(self, grid: Grid, parts: Mapping[int, tuple[Backend, Executable]], job: "Job | None") -> None:
        self.grid, self.parts, self.job = grid, parts, job
        self.ranks = list(parts)
        self.home = job, tuple(backend.name for backend, _ in parts.values())
        self.lines: dict[tuple[int, int, bool], Transport] = {}
        self._lock = threading.Lock()

    def place(self, rank: int, array: Array) -> Stored:
        return self.parts[rank][0].place(array)

    def fetch(self, rank: int, piece: Stored | None) -> Array:
        array = None if piece is None else to_host(piece)
        if self.job:
            return self.job.broadcast(array, rank // len(self.ranks))
        assert array is not None
        return array

    def run(self, inputs: Pieces, sizes: Sizes, host: Host, digest: int) -> tuple[Pieces, Stats]:
        post = _Post(self)

        def work(rank: int) -> tuple[list[Stored], Stats]:
            executable, end = self.parts[rank][1], _End(post, rank, host)
            try:
                outputs, stats = executable.run(inputs[rank], sizes, end)
            except BaseException as error:
                post.close(error)
                raise
            return outputs, replace(stats, sent_bytes=end.sent, weight_bytes=getattr(executable, "weight_bytes", None))

        with (
            self._lock,
            self.job.turn(digest) if self.job else nullcontext(),
            ThreadPoolExecutor(len(self.ranks)) as pool,
        ):
            try:
                outputs, shards = zip(*pool.map(work, self.ranks), strict=True)
            except BaseException as error:
                raise post.close(error) from None
        return dict(zip(self.ranks, outputs, strict=True)), together(shards)


class _Post:
    """The parcels of one run. The first error ends every wait."""

    def __init__(self, crew: Threads) -> None:
        self._crew, self._grid, links = crew, crew.grid, range(crew.grid.links)
        self._boxes = {(rank, link): SimpleQueue[Stored | None]() for rank in crew.ranks for link in links}
        self._errors: list[BaseException] = []

    def close(self, error: BaseException) -> BaseException:
        self._errors.append(error)
        for box in self._boxes.values():
            box.put(None)
        return self._errors[0]

    def check(self) -> None:
        if self._errors:
            raise InterruptedError

    def send(self, rank: int, link: int, parcel: Stored) -> None:
        self.check()
        if (address := (self._grid.neighbour(rank, link), link ^ 1)) in self._boxes:
            self._boxes[address].put(parcel)
        else:
            self._line(rank, link, sends=True).send(parcel)

    def expect(self, rank: int, link: int, size: int) -> Callable[[], Stored]:
        if (self._grid.neighbour(rank, link), link ^ 1) not in self._boxes:
            return self._line(rank, link, sends=False).expect(size, self.check)

        def arrival() -> Stored:
            if (parcel := self._boxes[rank, link].get()) is None:
                raise InterruptedError
            return parcel

        return arrival

    def _line(self, rank: int, link: int, *, sends: bool) -> Transport:
        crew, other = self._crew, self._grid.neighbour(rank, link)
        if (key := (rank, link, sends)) not in crew.lines:
            assert crew.job
            tag = other * self._grid.links + (link ^ 1) if sends else rank * self._grid.links + link
            crew.lines[key] = Transport(crew.job, crew.parts[rank][0], other // len(crew.ranks), tag, sends, self.check)
        return crew.lines[key]


class _End(Host):
    """What one part sees. Only the first uses feeders and receivers."""

    def __init__(self, post: _Post, rank: int, host: Host) -> None:
        self._post, self._rank, self._host, self.sent = post, rank, host, 0

    def feed(self, channel: int) -> Sequence[Array]:
        return self._host.feed(channel)

    def receive(self, channel: int, arrays: Sequence[Array]) -> None:
        self._host.receive(channel, arrays)

    def send(self, link: int, parcel: Stored) -> None:
        self.sent += parcel.shape[0]
        self._post.send(self._rank, link, parcel)

    def expect(self, link: int, size: int) -> Callable[[], Stored]:
        return self._post.expect(self._rank, link, size)
