"""Estimates a chip's size on an ECP5 without synthesis. Multipliers and block RAMs are counted; LUTs are a fit."""

from collections.abc import Mapping

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import SLIDING_TAPS
from tandem.rtl.gateware.links import window

RESOURCES = {"LUTs": 83_640, "DSPs": 156, "block RAMs": 208}
"""These are the resources of an ECP5-85F."""
_BLOCK_DEPTH, _SMALL_DEPTH = 512, 16
"""A block RAM, and a memory made of LUTs, hold this many words."""
_LUTS = {
    "control": 13995,
    "lanes": 8613,
    "array cells": 148,
    "crossbar points": 346,
    "DMA shifter bytes": 85,
    "latency queue memories": 85,
    "queue entries": 48,
    "address bits": 359,
    "convolution control": 1150,
    "convolution lanes": 2700,
    "window taps": 190,
    "link control": 1450,
    "link buffer blocks": 157,
    "link port bytes": 17,
}
"""One unit of each of the `terms` takes this many LUTs. `python -m benchmarks.chip.area` fits them to synthesis."""


def terms(config: ChipConfig) -> dict[str, int]:
    """Counts the parts of a chip in which its LUTs are taken to be linear."""
    convolving_lanes = config.array if config.convolution else 0
    return {
        "control": 1,
        "lanes": config.array,
        "array cells": config.array**2,
        "crossbar points": config.array * config.banks,
        "DMA shifter bytes": config.bus_bytes,
        "latency queue memories": -(-config.memory_latency // _SMALL_DEPTH),
        "queue entries": config.queue_depth,
        "address bits": config.bank_bytes.bit_length(),
        "convolution control": int(config.convolution),
        "convolution lanes": convolving_lanes,
        "window taps": convolving_lanes * min(config.array, SLIDING_TAPS),
        "link control": min(config.links, 1),
        "link buffer blocks": window(config) if config.links else 0,
        "link port bytes": config.links * config.link_bytes,
    }


def estimate(config: ChipConfig) -> dict[str, int]:
    """Estimates each resource. It ignores the features other than convolution, each about 1% of the LUTs or less."""
    lanes, lines = config.array, config.bank_bytes // config.line_bytes
    scratchpad_rams = config.banks * lanes * -(-lines // _BLOCK_DEPTH)
    instruction_rams, table_rams = 4 * -(-config.instruction_words // _BLOCK_DEPTH), 4 * lanes
    multipliers = lanes**2 + 7 * lanes + 21
    if config.convolution:  # Each output lane has a 32-bit multiplier, and the window generator two narrow ones.
        multipliers, table_rams = multipliers + 4 * lanes + 2, table_rams + lanes
    return {
        "LUTs": sum(count * _LUTS[name] for name, count in terms(config).items()),
        "DSPs": multipliers,
        "block RAMs": scratchpad_rams + instruction_rams + table_rams,
    }


def parts(used: Mapping[str, int]) -> float:
    """Returns one figure for the area: the mean of the shares of an ECP5-85F's resources."""
    return sum(used[name] / count for name, count in RESOURCES.items()) / len(RESOURCES)
