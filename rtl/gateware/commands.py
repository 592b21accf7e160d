"""The commands that the dispatcher gives the units: instructions with every register read and every operand checked."""

from enum import IntEnum

from amaranth.hdl import Module, signed
from amaranth.lib import wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import BLOCK_BYTES, SLIDING_TAPS, WINDOW, WORD_BYTES, Unit
from tandem.rtl.gateware.logic import Value, fit, log2, wire

WORD_BITS = 8 * WORD_BYTES
COORDINATE = signed(16)
"""A row or a column of a convolution's image has this shape."""
BLOCK_BITS = 32 - log2(BLOCK_BYTES)
"""An address or a length in link blocks has this many bits."""


MATMUL_FLAGS = ("a_transposed", "b_transposed", "infinities")


class VectorKind(IntEnum):
    """The kinds of command that the vector unit runs."""

    ELEMENTWISE = 0
    REDUCE_ROWS = 1
    REDUCE_COLUMNS = 2
    TRANSPOSE = 3
    PEEK = 4
    LOOKUP = 5


class Layouts:
    """The widths and records of one configuration.

    A `scale` is log2 of an element's size, and `step_cycles` is the slowdown from operands that share a bank.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        self.bank, self.lane = log2(config.banks), log2(config.array)
        self.byte = log2(config.bank_bytes)
        self.count = self.byte + 1
        self.quarter = self.byte - self.lane
        """An operand's address has this many bits. It counts quarters of a line: chunks of the narrowest elements."""
        self.length = max(self.byte, log2(config.instruction_words * WORD_BYTES)) + 1
        """The length of a transfer's row, in bytes, has this many bits."""
        self.pc = log2(config.instruction_words)
        self.taps = min(config.array, SLIDING_TAPS)
        """A sliding window holds this many taps."""

        self.location = StructLayout({"bank": self.bank, "address": self.quarter, "format": 3, "scale": 2})
        self.operand = StructLayout({"first": self.location, "pitch": self.quarter})
        self.source = StructLayout({"operand": self.operand, "mode": 2, "used": 1, "scalar": 32})
        extent = {"empty": 1, "last_row": self.count, "last_column": self.count}
        self.axis = StructLayout({"start": COORDINATE, "size": COORDINATE, "window": WINDOW})
        self.convolution = StructLayout(
            {"enabled": 1, "function": 2, "partial": 1}
            | {"last_sliding_tap": self.lane, "split_row": COORDINATE.width - 1}
            | dict.fromkeys(("sums", "rest"), self.bank)
            | dict.fromkeys(("header", "to_row", "a_row", "last_pixel"), self.quarter)
            | dict.fromkeys(("down", "across"), self.axis)
            | dict.fromkeys(("a_zero", "b_zero"), signed(9))
        )
        """A conv adds this to a matmul's command. `last_sliding_tap` is 0 unless its window slides."""
        self.matrix = StructLayout(
            extent
            | dict.fromkeys(("to", "a", "b"), self.operand)
            | dict.fromkeys(("accumulate", *MATMUL_FLAGS), 1)
            | {"last_depth": self.count, "step_cycles": 2}
            | ({"convolution": self.convolution} if config.convolution else {})
        )
        self.vector = StructLayout(
            extent | {"kind": 3, "function": 6, "to": self.operand} | dict.fromkeys("abc", self.source)
        )
        self.transfer = StructLayout(
            dict.fromkeys(("empty", "fetch", "indexed"), 1)
            | dict.fromkeys(("bank", "index_bank"), self.bank)
            | dict.fromkeys(("dram", "dram_row", "dram_plane", "index_stride", "index_limit"), 32)
            | dict.fromkeys(("tile_row", "tile_plane", "index", "index_plane"), self.byte)
            | dict.fromkeys(("last_plane", "last_row", "first_plane", "end_plane", "first_row", "end_row"), self.count)
            | dict.fromkeys(("tile", "length", "first_byte", "end_byte"), self.length)
        )
        self.commands = {
            Unit.LOAD: self.transfer,
            Unit.STORE: self.transfer,
            Unit.MATRIX: self.matrix,
            Unit.VECTOR: self.vector,
        }
        self.claim = StructLayout({"pc": self.pc, "wait": 1, "banks": config.banks})
        """A claim is what an instruction needs from the scoreboard. `banks` is a mask."""
        self.message = StructLayout(
            dict.fromkeys(("sends", "receives", "syncs"), 1)
            | {"pc": self.pc, "word": WORD_BITS, "port": 3, "block": BLOCK_BITS, "blocks": BLOCK_BITS}
            | dict.fromkeys(("sends_left", "receives_left"), 16)
        )


def unit_port(command: StructLayout) -> wiring.Signature:
    """Describes a unit's handshake, as the scoreboard sees it.

    `ready` is high while the unit is idle and in an instruction's last cycle, and only then may `start` be. `done`
    pulses for each instruction, in order, when another that starts in the next cycle is sure to see its results.
    """
    return wiring.Signature({"start": Out(1), "command": Out(command), "ready": In(1), "done": In(1), "fault": In(3)})


def dispatch_port(layouts: Layouts) -> wiring.Signature:
    """Describes the dispatcher's output. `units` is the one-hot target unit; `ends` marks a halt or a fault instead."""
    commands = {name: Out(getattr(layouts, name)) for name in ("transfer", "matrix", "vector", "claim")}
    instruction = {"pc": Out(32), "word": Out(WORD_BITS)}
    return wiring.Signature(commands | instruction | {"units": Out(len(Unit)), "ends": Out(1), "fault": Out(3)})


def convolution_of(m: Module, layouts: Layouts, command: Value) -> Value:
    """Returns a command's part for a conv. It is all zeros for a matmul, and on a chip without convolution."""
    if "convolution" in layouts.matrix.members:
        return command.convolution
    return layouts.convolution(wire(m, fit(0, layouts.convolution.size)))
