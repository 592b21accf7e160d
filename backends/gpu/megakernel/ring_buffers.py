"""The ring buffers in pinned host memory that carry a running megakernel's infeeds and outfeeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tandem.compiler.ir.steps import HostTransfer
from tandem.compiler.ir.symbolic import Size, maximum, round_up, vmax

HEADER = 128
"""A ring starts with a header of this many bytes, which holds four 64-bit words.

They count the items that the kernel has moved, may move and has asked to move, and the nanoseconds that it will wait.
"""
OUTFEED_CHANNEL = -1
"""All outfeeds share the ring of this channel, so that they keep their order."""
_MOST_SLOTS, _MOST_BYTES = 64, 16 << 20


@dataclass(frozen=True)
class Ring:
    channel: int
    offset: Size
    slots: int
    slot_bytes: Size

    @property
    def end(self) -> Size:
        return self.offset + HEADER + self.slots * self.slot_bytes


def channel_of(transfer: HostTransfer) -> int:
    return transfer.channel if transfer.feeds else OUTFEED_CHANNEL


def item_offsets(transfer: HostTransfer) -> list[Size]:
    """Returns the offset of each buffer in a slot, and then the slot's end.

    A slot starts with the transfer's number.
    """
    return list(accumulate((round_up(place.nbytes, 16) for place in transfer.places), initial=16))


def make_rings(transfers: Sequence[HostTransfer]) -> tuple[Ring, ...]:
    """Lays out a ring for each channel. Items too large for two slots get none, and the kernel pauses for them."""
    rings: list[Ring] = []
    for channel in dict.fromkeys(map(channel_of, transfers)):
        size = maximum(*(item_offsets(x)[-1] for x in transfers if channel_of(x) == channel))
        if (slots := min(_MOST_BYTES // vmax(size), _MOST_SLOTS)) >= 2:
            rings.append(Ring(channel, round_up(rings[-1].end, HEADER) if rings else 0, slots, size))
    return tuple(rings)
