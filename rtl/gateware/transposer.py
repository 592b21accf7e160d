"""The transposer, which turns rows of a square block into columns."""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from tandem.rtl.gateware.block import Cell, assign
from tandem.rtl.gateware.logic import log2, rotated, split, wire
from tandem.rtl.gateware.pipeline import delay


class Transposer(Cell):
    """A double buffer of square blocks that takes rows, and gives rows or, with `transpose`, columns, a cycle later.

    Row r is stored rotated by r, in a memory for each lane, so that a column too has one element in every memory.
    """

    can_transpose = True

    def __init__(self, lanes: int) -> None:
        ports = dict.fromkeys(("write", "read", "transpose", "clear"), In(1))
        super().__init__(ports | {"words": In(32).array(lanes), "transposed": Out(32).array(lanes)})

    def build(self, m: Module) -> None:
        lanes = len(self.words)
        written, taken = Signal(log2(lanes) + 1), Signal(log2(lanes) + 1)
        m.d.sync += [
            written.eq(Mux(self.clear, 0, written + self.write)),
            taken.eq(Mux(self.clear, 0, taken + self.read)),
        ]
        found = []
        row_in = rotated(m, Cat(self.words), wire(m, -written), 32) if self.can_transpose else Cat(self.words)
        for lane, word in enumerate(split(row_in, 32)):
            m.submodules[f"lane_{lane}"] = memory = Memory(shape=32, depth=2 * lanes, init=[])
            assign(m, memory.write_port(), en=self.write, addr=written, data=word)
            row = Cat((lane - taken)[: log2(lanes)], taken[-1])
            assign(
                m, port := memory.read_port(domain="comb"), addr=Mux(self.transpose & self.can_transpose, row, taken)
            )
            found.append(port.data)
        row_out = rotated(m, wire(m, Cat(found)), taken, 32) if self.can_transpose else Cat(found)
        assign(m, self, transposed=split(delay(m, row_out), 32))


class RowQueue(Transposer):
    """A transposer without its rotators, which gives only rows but has the same timing."""

    can_transpose = False
