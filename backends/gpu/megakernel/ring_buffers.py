"""The rings in the host's memory through which a single kernel takes a feeder's items and gives a receiver's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tandem.compiler.ir.steps import HostTransfer
from tandem.compiler.ir.symbolic import Size, maximum, round_up, vmax

HEADER = 128
"""A ring starts with four 64-bit words: the items that the kernel has moved, that it may, and that it has asked to;
and the nanoseconds that it will wait."""
RECEIVED = -1
"""The channel of the one ring that all receivers share, so that they keep their order."""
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


def channel_of(exchange: HostTransfer) -> int:
    return exchange.channel if exchange.feeds else RECEIVED


def item_offsets(exchange: HostTransfer) -> list[Size]:
    """Of each buffer in a slot, and then of the slot's end. The number of the exchange comes first."""
    return list(accumulate((round_up(place.nbytes, 16) for place in exchange.places), initial=16))


def make_rings(exchanges: Sequence[HostTransfer]) -> tuple[Ring, ...]:
    """Items too large for two slots have no ring. The kernel pauses for them."""
    rings: list[Ring] = []
    for channel in dict.fromkeys(map(channel_of, exchanges)):
        size = maximum(*(item_offsets(x)[-1] for x in exchanges if channel_of(x) == channel))
        if (slots := min(_MOST_BYTES // vmax(size), _MOST_SLOTS)) >= 2:
            rings.append(Ring(channel, round_up(rings[-1].end, HEADER) if rings else 0, slots, size))
    return tuple(rings)
