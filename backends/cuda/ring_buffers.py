"""The host's end of the ring buffers in pinned memory that carry a megakernel's infeed and outfeed."""

import math
from collections.abc import Sequence

import numpy as np

from tandem.backends.gpu.megakernel.ring_buffers import HEADER, OUTFEED_CHANNEL, Ring, channel_of, item_offsets
from tandem.backends.gpu.module import Megakernel
from tandem.backends.protocol import Host
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.symbolic import evaluate

_MOVED, _ALLOWED, _ASKED, _TIMEOUT = range(4)
"""The words of a ring's header: the items that the kernel has moved, may move and has asked for, and its timeout."""
_TIMEOUT_NS = 100_000_000
"""How long a kernel waits for the host. After that it pauses, since the host may be waiting for the GPU."""


class _HostEnd:
    def __init__(self, ring: Ring, memory: Array, sizes: Sizes) -> None:
        start, end = evaluate(ring.offset, sizes), evaluate(ring.end, sizes)
        self.channel, self.slots = ring.channel, memory[start + HEADER : end].reshape(ring.slots, -1)
        self.words = memory[start : start + HEADER].data.cast("Q")
        self.words[_MOVED] = self.words[_ASKED] = self.done = 0
        self.words[_ALLOWED] = ring.slots if ring.channel == OUTFEED_CHANNEL else 0
        self.words[_TIMEOUT] = _TIMEOUT_NS


class Rings:
    """The ring buffers of one launch.

    A feeder's items are copied in ahead of need, and are taken from the feeder only once the kernel has read them.
    """

    def __init__(self, step: Megakernel, memory: Array, sizes: Sizes, host: Host) -> None:
        self.address, self._host = memory.ctypes.data, host
        self._ends = [_HostEnd(ring, memory, sizes) for ring in step.rings]
        self._feeding = [end for end in self._ends if end.channel != OUTFEED_CHANNEL]
        self._transfers = step.transfers
        self._layouts = [
            [
                (evaluate(offset, sizes), port.dtype, port.shape_at(sizes))
                for offset, port in zip(item_offsets(transfer), transfer.ports, strict=False)
            ]
            for transfer in step.transfers
        ]
        self._numbers = {channel_of(transfer): i for i, transfer in enumerate(step.transfers)}

    @staticmethod
    def nbytes(step: Megakernel, sizes: Sizes) -> int:
        return evaluate(step.rings[-1].end, sizes)

    def request_pause(self) -> None:
        """Makes the kernel pause at its next host transfer."""
        for end in self._ends:
            end.words[_TIMEOUT] = 0

    def serve(self) -> bool:
        """Empties the outfeed ring and refills the infeed rings, and returns whether there was anything to do.

        What the kernel sent before it asked for an item is delivered first.
        """
        starved = [end for end in self._feeding if end.words[_ASKED] > end.words[_ALLOWED]]
        busy = self.drain()
        self.consume()
        self._host.poll()
        for end in self._feeding:
            busy |= self._refill(end, wait=end in starved)
        return busy

    def drain(self) -> bool:
        """Delivers what is in the outfeed ring, and returns whether there was anything."""
        busy = False
        for end in (end for end in self._ends if end.channel == OUTFEED_CHANNEL):
            for _ in range(end.words[_MOVED] - end.done):
                slot = end.slots[end.done % len(end.slots)].copy()
                end.done, busy = end.done + 1, True
                end.words[_ALLOWED] = end.done + len(end.slots)
                number = int(slot[:4].view(np.int32)[0])
                self._host.outfeed(self._transfers[number].channel, self._arrays(slot, number))
        return busy

    def consume(self) -> None:
        """Takes from each feeder the items that the kernel has read."""
        for end in self._feeding:
            while end.done < end.words[_MOVED]:
                end.done += 1
                self._host.skip(end.channel)

    def _refill(self, end: _HostEnd, *, wait: bool) -> bool:
        count = end.words[_ALLOWED]
        if count - end.done == len(end.slots):
            return False
        if (given := self._host.peek(end.channel, count - end.done, wait)) is None:
            if wait:
                self.request_pause()
            return False
        slot = end.slots[count % len(end.slots)]
        for target, array in zip(self._arrays(slot, self._numbers[end.channel]), given, strict=True):
            target[...] = array
        end.words[_ALLOWED] = count + 1
        return True

    def _arrays(self, slot: Array, number: int) -> Sequence[Array]:
        return [
            slot[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            for offset, dtype, shape in self._layouts[number]
        ]
