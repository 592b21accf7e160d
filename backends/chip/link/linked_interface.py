"""Converts the sharded inputs and outputs of linked chips to and from the text in their binary's header."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tandem.backends.chip.link.interface import (
    Interface,
    by_register,
    check_dims_are_given,
    read_port,
    size_text,
    write_port,
)
from tandem.compiler.ir.signature import Port, Signature
from tandem.compiler.ir.symbolic import parse
from tandem.compiler.sharding.grid import Grid
from tandem.compiler.sharding.placements import Split
from tandem.compiler.sharding.tilings import Ports, Tiles, Tiling, ranks_of
from tandem.errors import FileError, ProgramError
from tandem.isa.binary import Binary, LinkedBinary, TiledBuffer


def linked_binary(grid: Grid, chips: Sequence[Binary], ports: Ports) -> LinkedBinary:
    text = partial(size_text, dims=ports.signature.dims)

    def written(tiling: Tiling) -> Any:
        if isinstance(tiling, int):
            return tiling
        x = tiling.split
        split = [x.axis, *map(text, (x.outer, x.count, x.unit))] if x else None
        return {"split": split, "parts": list(map(written, tiling.parts))}

    def buffers(side: Sequence[Port], tilings: Sequence[Tiling]) -> tuple[TiledBuffer, ...]:
        pairs = zip(side, tilings, strict=True)
        return tuple(TiledBuffer(*write_port(x, ports.signature.dims), written(tiling)) for x, tiling in pairs)

    inputs, outputs = buffers(ports.signature.inputs, ports.inputs), buffers(ports.signature.outputs, ports.outputs)
    return LinkedBinary(grid.axes, tuple(chips), inputs, outputs)


def ring_of(chips: Sequence[Binary]) -> LinkedBinary:
    """Links hand-written programs in a ring. Inputs of one name share an array, and outputs get their chip's number."""
    places = [(x, rank) for rank, chip in enumerate(chips) for x in chip.inputs]
    inputs = (
        TiledBuffer(name, x.dtype, x.shape, {"split": None, "parts": [rank for y, rank in places if y.name == name]})
        for name, x in {x.name: x for x, _ in places}.items()
    )
    outputs = (TiledBuffer(f"{x.name}@{i}", x.dtype, x.shape, i) for i, chip in enumerate(chips) for x in chip.outputs)
    return LinkedBinary((("ring", len(chips)),), tuple(chips), tuple(inputs), tuple(outputs))


def ports_of(binary: LinkedBinary) -> Ports:
    try:
        return _ports_of(binary)
    except (LookupError, TypeError, ValueError, ProgramError) as error:
        raise FileError(f"the linked chips' signature is not valid: {error}") from error


def _ports_of(binary: LinkedBinary) -> Ports:
    grid, first = Grid(binary.axes), binary.chips[0]
    if grid.size != len(binary.chips) or first.config.links < grid.links:
        raise ValueError(
            f"it needs {grid.size} chips that have {grid.links} links, as with `.chip tiny links={grid.links}`"
        )
    for number, chip in enumerate(binary.chips):
        first.config.require_same(chip.config, f"unlike that of chip {number}, the program of chip 0")
        if chip.dims != first.dims:
            raise ValueError(f"chips 0 and {number} declare different dimensions")
    parts = [Interface.of(chip, part=True).signature for chip in binary.chips]
    size = partial(parse, names=by_register(dims := parts[0].dims))

    def read(tiling: Any) -> Tiling:
        if isinstance(tiling, int):
            return tiling
        split, children = tiling["split"], tuple(map(read, tiling["parts"]))
        return Tiles(split and Split(split[0], size(split[1]), size(split[2]), size(split[3]), len(children)), children)

    sides = binary.inputs, binary.outputs
    inputs, outputs = (tuple(read_port(x, dims) for x in side) for side in sides)
    ports = Ports(Signature(dims, inputs, outputs), *(tuple(read(x.tiling) for x in side) for side in sides))
    for side in ("inputs", "outputs"):
        pairs = zip(getattr(ports.signature, side), getattr(ports, side), strict=True)
        pieces = [(rank, port.name.removesuffix(f"@{rank}")) for port, tiling in pairs for rank in ranks_of(tiling)]
        own = [(rank, x.name.removesuffix(f"@{rank}")) for rank, part in enumerate(parts) for x in getattr(part, side)]
        if sorted(pieces, key=lambda piece: piece[0]) != own:
            raise ValueError(f"the chips do not declare their {side} in one order")
    check_dims_are_given(dims, inputs)
    return ports
