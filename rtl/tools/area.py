"""Estimates a chip's size on an ECP5 without synthesis.

Each block's resources are taken to be linear in some terms. `python -m benchmarks.chip.area --write` fits the resources
of one unit of each term to synthesis of that block, and keeps them in area.json.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import TypeAlias

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import SLIDING_TAPS
from tandem.rtl.gateware.links import window
from tandem.rtl.tools.parts import LARGEST, Part
from tandem.support.files import write_atomically

RESOURCES = ("LUTs", "DSPs", "block RAMs")
_FIT = Path(__file__).with_suffix(".json")
_BLOCK_DEPTH, _SMALL_DEPTH = 512, 16
"""A block RAM holds this many 32-bit words, and a memory made of LUTs this many."""
_INTEGER_MULTIPLIER_LUTS, _FLOAT_MULTIPLIER_LUTS = 239, 979
"""A cell of the array takes this many LUTs in place of a DSP, by synthesis of multipliers of 9 and of 18 bits."""

Terms: TypeAlias = dict[str, int]
Coefficients: TypeAlias = dict[str, dict[str, float]]
"""For each term, these are the resources that one unit of it takes. What is left out is zero."""


def _block_rams(*, size: int, width: int) -> int:
    """Counts the block RAMs of a memory of `size` bytes, whose words have `width` bytes."""
    return width // 4 * -(-size // width // _BLOCK_DEPTH)


def _front_end(config: ChipConfig) -> Terms:
    queue_memories = -(-config.queue_depth // _SMALL_DEPTH)
    return {
        "ticket bits of banks": config.banks * (3 * config.queue_depth + 1).bit_length(),
        "command queue memories": config.pipelined * queue_memories,
        "deep serial queues": not config.pipelined and config.queue_depth >= _SMALL_DEPTH,
        "address bits": config.bank_bytes.bit_length(),
        "instruction RAM rows": -(-config.instruction_words // _BLOCK_DEPTH),
        "counters": config.counters,
        "register RAMs": 0 if config.pipelined else config.register_ports,
        "pipelined": config.pipelined,
        "serial": not config.pipelined,
        "convolution": config.convolution,
        "links": min(config.links, 1),
    }


def _dma(config: ChipConfig) -> Terms:
    return {
        "constant": 1,
        "bus bytes": config.bus_bytes,
        "shifter bytes": config.dma_bytes,
        "latency queue memories": config.dma_pieces // _SMALL_DEPTH,
        "address bits": config.bank_bytes.bit_length(),
        "windows": config.windows,
        "parallel multipliers": not config.bit_serial_addresses,
    }


def _scratchpad(config: ChipConfig) -> Terms:
    return {
        "address bits of banks": config.banks * (config.bank_bytes // config.port_bytes).bit_length(),
        "port bytes of banks": config.banks * config.port_bytes,
        "vector port bytes of banks": config.banks * config.port_bytes * config.vector_read_ports,
        "DMA bytes of banks": config.banks * config.dma_bytes,
        "RAMs": config.banks * _block_rams(size=config.bank_bytes, width=config.port_bytes),
    }


def _vector(config: ChipConfig) -> Terms:
    float_lanes = config.floats * config.lanes
    return {
        "constant": 1,
        "lanes": config.lanes,
        "float lanes": float_lanes,
        "float16 lanes": config.float16 * float_lanes,
        "float8 lanes": config.float8 * float_lanes,
        "lanes with three ports": (config.vector_read_ports == 3) * config.lanes,
        "transposer cells": config.lanes**2,
        "lookup lanes": config.convolution * config.lanes,
    }


def _matrix(config: ChipConfig) -> Terms:
    float_columns, output_lanes = config.floats * config.array, config.convolution * config.output_lanes
    taps = config.convolution * config.array * min(config.array, SLIDING_TAPS)
    return {
        "constant": 1,
        "columns": config.array,
        "float columns": float_columns,
        "small float columns": (config.float16 + config.float8) * float_columns,
        "transposed columns": config.transposed_a * config.array,
        "cells": config.array**2,
        "float cells": config.floats * config.array**2,
        "convolution": config.convolution,
        "window taps": taps,
        "float window taps": config.floats * taps,
        "output lanes": output_lanes,
        "float output lanes": config.floats * output_lanes,
        "columns with a bias": config.convolution * float_columns,
        "accumulator RAMs": _block_rams(size=config.bank_bytes, width=config.line_bytes),
    }


def _links(config: ChipConfig) -> Terms:
    if not config.links:
        return {}
    return {
        "constant": 1,
        "buffer blocks": window(config),
        "link bytes": config.link_bytes,
        "port bytes": config.links * config.link_bytes,
    }


BLOCKS: dict[str, Callable[[ChipConfig], Terms]] = {
    "front end": _front_end,
    "DMA": _dma,
    "scratchpad": _scratchpad,
    "vector": _vector,
    "matrix": _matrix,
    "links": _links,
}
"""These are the top-level blocks, each with the function that counts its terms."""


@dataclass(frozen=True)
class Fit:
    blocks: dict[str, Coefficients]
    packing: float
    """A whole core, as nextpnr packs it, has this many times the LUTs of its blocks as Yosys maps them alone."""

    @staticmethod
    @cache
    def stored() -> "Fit":
        return Fit(**json.loads(_FIT.read_text()))

    def store(self) -> None:
        write_atomically(_FIT, f"{json.dumps(asdict(self), indent=2)}\n".encode())

    def of_block(self, block: str, config: ChipConfig, resource: str) -> float:
        each = self.blocks[block]
        return sum(count * each.get(term, {}).get(resource, 0) for term, count in BLOCKS[block](config).items())

    def of_chip(self, config: ChipConfig) -> dict[str, int]:
        used = {name: sum(self.of_block(block, config, name) for block in BLOCKS) for name in RESOURCES}
        used["LUTs"] *= self.packing
        return {name: round(count) for name, count in used.items()}


def estimate(config: ChipConfig) -> dict[str, int]:
    """Estimates each resource, with every multiplier in a DSP."""
    return Fit.stored().of_chip(config)


def fits(config: ChipConfig, part: Part) -> bool:
    """Estimates whether a chip fits a part, once the multipliers that find no DSP are built from LUTs."""
    used = estimate(config)
    soft = max(used["DSPs"] - part.dsps, 0)
    luts = used["LUTs"] + soft * (_FLOAT_MULTIPLIER_LUTS if config.floats else _INTEGER_MULTIPLIER_LUTS)
    return not part.shortfalls(used | {"LUTs": luts, "DSPs": used["DSPs"] - soft})


def share(used: Mapping[str, int]) -> float:
    """Returns one figure for the area: the mean of the shares of an ECP5-85F's resources."""
    return sum(used[name] / LARGEST.resources[name] for name in RESOURCES) / len(RESOURCES)
