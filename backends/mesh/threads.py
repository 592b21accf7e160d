"""Runs a mesh of GPUs or NumPy devices: a thread drives each, and passes messages to the others."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tandem.backends.mesh.program import ShardsByRank, combined_stats
from tandem.backends.mesh.transport import Transport
from tandem.backends.protocol import AnyArray, Backend, Executable, Host, Stats, to_host
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.sharding.grid import Grid

if TYPE_CHECKING:
    from tandem.backends.mesh.mpi import Job


class ThreadedGroup:
    """A `DeviceGroup` with one thread for each rank in this process."""

    def __init__(self, grid: Grid, programs: Mapping[int, tuple[Backend, Executable]], job: "Job | None") -> None:
        self.grid, self.programs, self.job = grid, programs, job
        self.ranks = list(programs)
        self.home = job, tuple(backend.name for backend, _ in programs.values())
        self.transports: dict[tuple[int, int, bool], Transport] = {}
        self._lock = threading.Lock()

    def place(self, rank: int, array: Array) -> AnyArray:
        return self.programs[rank][0].place(array)

    def fetch(self, rank: int, piece: AnyArray | None) -> Array:
        array = None if piece is None else to_host(piece)
        if self.job:
            return self.job.broadcast(array, rank // len(self.ranks))
        assert array is not None
        return array

    def run(self, inputs: ShardsByRank, sizes: Sizes, host: Host, digest: int) -> tuple[ShardsByRank, Stats]:
        mailboxes = _Mailboxes(self)

        def work(rank: int) -> tuple[list[AnyArray], Stats]:
            executable, end = self.programs[rank][1], _RankHost(mailboxes, rank, host)
            try:
                outputs, stats = executable.run(inputs[rank], sizes, end)
            except BaseException as error:
                mailboxes.close(error)
                raise
            return outputs, replace(stats, sent_bytes=end.sent, weight_bytes=getattr(executable, "weight_bytes", None))

        with (
            self._lock,
            self.job.collective(digest) if self.job else nullcontext(),
            ThreadPoolExecutor(len(self.ranks)) as pool,
        ):
            try:
                outputs, shards = zip(*pool.map(work, self.ranks), strict=True)
            except BaseException as error:
                raise mailboxes.close(error) from None
        return dict(zip(self.ranks, outputs, strict=True)), combined_stats(shards)


class _Mailboxes:
    """The messages of one run, in a queue for each link. The first error ends every wait."""

    def __init__(self, group: ThreadedGroup) -> None:
        self._group, self._grid, links = group, group.grid, range(group.grid.links)
        self._boxes = {(rank, link): SimpleQueue[AnyArray | None]() for rank in group.ranks for link in links}
        self._errors: list[BaseException] = []

    def close(self, error: BaseException) -> BaseException:
        self._errors.append(error)
        for box in self._boxes.values():
            box.put(None)
        return self._errors[0]

    def check(self) -> None:
        if self._errors:
            raise InterruptedError

    def send(self, rank: int, link: int, payload: AnyArray) -> None:
        self.check()
        if (address := (self._grid.neighbour(rank, link), link ^ 1)) in self._boxes:
            self._boxes[address].put(payload)
        else:
            self._transport(rank, link, sends=True).send(payload)

    def expect(self, rank: int, link: int, size: int) -> Callable[[], AnyArray]:
        if (self._grid.neighbour(rank, link), link ^ 1) not in self._boxes:
            return self._transport(rank, link, sends=False).expect(size, self.check)

        def arrival() -> AnyArray:
            if (payload := self._boxes[rank, link].get()) is None:
                raise InterruptedError
            return payload

        return arrival

    def _transport(self, rank: int, link: int, *, sends: bool) -> Transport:
        group, other = self._group, self._grid.neighbour(rank, link)
        if (key := (rank, link, sends)) not in group.transports:
            assert group.job
            tag = other * self._grid.links + (link ^ 1) if sends else rank * self._grid.links + link
            group.transports[key] = Transport(
                group.job, group.programs[rank][0], other // len(group.ranks), tag, sends, self.check
            )
        return group.transports[key]


class _RankHost(Host):
    """The `Host` of one rank. Only the first rank has infeed and outfeed."""

    def __init__(self, mailboxes: _Mailboxes, rank: int, host: Host) -> None:
        self._mailboxes, self._rank, self._host, self.sent = mailboxes, rank, host, 0

    def infeed(self, channel: int) -> Sequence[Array]:
        return self._host.infeed(channel)

    def outfeed(self, channel: int, arrays: Sequence[Array]) -> None:
        self._host.outfeed(channel, arrays)

    def send(self, link: int, payload: AnyArray) -> None:
        self.sent += payload.shape[0]
        self._mailboxes.send(self._rank, link, payload)

    def expect(self, link: int, size: int) -> Callable[[], AnyArray]:
        return self._mailboxes.expect(self._rank, link, size)
