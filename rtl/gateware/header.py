"""A convolution's header on its way from a read port into the FIFOs that hold it, and the FIFO of float biases."""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.arithmetic import INTEGERS
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import HEADER_LINES
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.logic import Value, among, log2, pick, split, wire
from tandem.rtl.gateware.memories import distributed_ram


def has_header(config: ChipConfig, format: Value, *, continues: Value, partial: Value) -> Value:
    """Returns whether a conv has a header: if it finishes its sums, or begins sums of floats."""
    return ~partial | ~continues & ~among(format, *INTEGERS) if config.floats else ~partial


def command_has_header(m: Module, config: ChipConfig, command: Value, conv: Value) -> Value:
    """Returns whether a command of the matrix unit, whose part for a conv is given too, has a header."""
    headed = has_header(config, command.a.first.format, continues=command.accumulate, partial=conv.partial)
    return wire(m, conv.enabled & headed)


def header_words(config: ChipConfig) -> int:
    """Returns the words of a header that one step brings: as many as a port reads, and the output lanes can take."""
    return min(config.lanes, config.output_lanes)


def header_steps(config: ChipConfig) -> int:
    """Returns the steps that bring the header of one chunk of N."""
    return HEADER_LINES * config.array // header_words(config)


def header_signature(config: ChipConfig, slots: int) -> wiring.Signature:
    """Describes `words` that go to the FIFOs' `slot`, from `column` on. `line` is one-hot, or 0 if there are none."""
    places = {"line": Out(HEADER_LINES), "slot": Out(range(slots)), "column": Out(log2(config.array))}
    return wiring.Signature(places | {"words": Out(32).array(header_words(config))})


class HeaderLoader(Block):
    """Takes the next words of a header from a port's `data` with each `load`, and says where they belong."""

    def __init__(self, config: ChipConfig, slots: int) -> None:
        self.config, ports = config, {"load": In(1), "data": In(8 * config.port_bytes)}
        super().__init__(ports | {"header": Out(header_signature(config, slots))})

    def build(self, m: Module) -> None:
        config, words, slot = self.config, header_words(self.config), self.header.slot
        part, line = Signal(range(config.array // words), name="part"), Signal(HEADER_LINES, init=1, name="line")
        with m.If(self.load):
            m.d.sync += part.eq(part + 1)
            with m.If(part.all()):
                m.d.sync += [line.eq(line.rotate_left(1)), slot.eq(slot + line[-1])]
        chosen = pick(m, part[: log2(config.lanes // words)], split(self.data, 32 * words))
        place = {"line": Mux(self.load, line, 0), "column": part.shift_left(log2(words))}
        assign(m, self.header, **place, words=split(chosen, 32))


class BiasFifo(Block):
    """Holds the first line of each header, from which a chunk's float sums start. `pop` drops the oldest."""

    def __init__(self, config: ChipConfig, slots: int) -> None:
        self.slots, ports = slots, {"header": In(header_signature(config, slots)), "pop": In(1)}
        super().__init__(ports | {"biases": Out(32).array(config.array)})

    def build(self, m: Module) -> None:
        header, oldest, words = self.header, Signal(range(self.slots), name="oldest"), len(self.header.words)
        m.d.sync += oldest.eq(oldest + self.pop)
        for first in range(0, len(self.biases), words):
            write = {"en": header.line[0] & (header.column == first), "addr": header.slot, "data": Cat(header.words)}
            found = distributed_ram(m, f"biases_{first}", self.slots, oldest, **write)
            m.d.comb += Cat(list(self.biases)[first : first + words]).eq(found)
