"""The DMA transfers between a tile and memory."""

from typing import NamedTuple

from tandem.backends.chip.cascades.tiles import MapTile, Tile
from tandem.backends.chip.codegen.ir import Op, Use
from tandem.compiler.ir.symbolic import Size
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Opcode, Sticky
from tandem.sim.timing import TRANSFER_LEAD


class _Pattern(NamedTuple):
    """Counts, and strides in elements."""

    columns: int
    rows: int = 1
    planes: int = 1
    tile_row: int = 0
    memory_row: int = 0
    memory_plane: int = 0


def _pattern(tile: Tile) -> _Pattern:
    """Joins pixels into rows, and rows into one, where they are adjacent on both sides. A spill is dense."""
    if not isinstance(tile, MapTile):
        return _Pattern(tile.bytes // tile.format.size)
    height, width, channels = len(tile.rows), tile.width, len(tile.channels)
    pixel, row = (tile.home.binding.pixel_stride, tile.home.binding.row_stride) if tile.home else (channels, 0)
    if tile.home and row != width * pixel:
        return _Pattern(channels, width, height, tile.pitch, pixel, row)
    if tile.pitch == pixel == channels:
        return _Pattern(height * width * channels)
    return _Pattern(channels, height * width, 1, tile.pitch, pixel)


def transfer_cycles(tile: Tile, config: ChipConfig) -> int:
    """Estimates the cycles until a transfer retires."""
    x, size, bus = _pattern(tile), tile.format.size, config.bus_bytes
    beats = (x.columns * size + bus - size) / bus if x.memory_row * size % bus else -(-x.columns * size // bus)
    return TRANSFER_LEAD + int(x.planes * x.rows * beats) + config.memory_latency


def transfer(opcode: Opcode, tile: Tile, address: Size, *, wait: bool) -> Op:
    x, size = _pattern(tile), tile.format.size
    sticky: dict[Sticky, Size] = {}
    if x.rows > 1:
        sticky |= {Sticky.TILE_ROW: x.tile_row, Sticky.DRAM_ROW: x.memory_row * size}
    if x.planes > 1:
        sticky |= {Sticky.TILE_PLANE: x.rows * x.tile_row, Sticky.DRAM_PLANE: x.memory_plane * size}
    counts = {"planes": x.planes, "rows": x.rows, "columns": x.columns}
    return Op(opcode, {"tile": Use(tile), "address": address, **counts, "wait": wait}, sticky)
