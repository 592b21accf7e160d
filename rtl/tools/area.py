"""A chip's size on an ECP5, without synthesis. Multipliers and block RAMs are counted, and LUTs are a fit."""

from collections.abc import Mapping

from tandem.isa.config import ChipConfig
from tandem.rtl.gateware.links import window

RESOURCES = {"LUTs": 83_640, "DSPs": 156, "block RAMs": 208}
"""What an ECP5-85F has."""
_BLOCK_DEPTH, _SMALL_DEPTH = 512, 16
"""Words in a block RAM, and in a memory made of LUTs."""
_LUTS = (13995, 7770, 148, 346, 85, 85, 48, 359, 1450, 157, 17)
"""For each of the `terms`."""


def terms(config: ChipConfig) -> tuple[int, ...]:
    """Control, lanes, the array, the crossbar, the engines' shifters, their delay lines, the queues and addresses.

    Then the links: their control, their buffer and their ports.
    """
    lanes, lines, queues = config.array, config.memory_latency, config.queue_depth
    wide = lanes, lanes**2, lanes * config.banks, config.bus_bytes
    linking = (1, window(config), config.links * config.link_bytes) if config.links else (0, 0, 0)
    return 1, *wide, -(-lines // _SMALL_DEPTH), queues, config.bank_bytes.bit_length(), *linking


def estimate(config: ChipConfig) -> dict[str, int]:
    """It leaves out the optional features, each of which is about 1% of the LUTs or less."""
    lanes, lines = config.array, config.bank_bytes // config.line_bytes
    blocks = config.banks * lanes * -(-lines // _BLOCK_DEPTH) + 4 * (
        -(-config.instruction_words // _BLOCK_DEPTH) + lanes
    )
    luts = sum(count * each for count, each in zip(terms(config), _LUTS, strict=True))
    return dict(zip(RESOURCES, (luts, lanes**2 + 7 * lanes + 21, blocks), strict=True))


def parts(used: Mapping[str, int]) -> float:
    """One figure for all: the mean of the shares of an ECP5-85F."""
    return sum(used[name] / count for name, count in RESOURCES.items()) / len(RESOURCES)
