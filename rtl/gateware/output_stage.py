"""A convolution's output stage, which turns accumulators into activations on their way to the scratchpad."""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import HEADER_LINES, MULTIPLIER, REQUANTIZATION
from tandem.rtl.gateware import floats
from tandem.rtl.gateware.block import Block, Cell
from tandem.rtl.gateware.datapath import MULTIPLY_CYCLES, multiply
from tandem.rtl.gateware.header import header_signature
from tandem.rtl.gateware.logic import Value, log2, pick, wire
from tandem.rtl.gateware.memories import distributed_ram
from tandem.rtl.gateware.pipeline import Pipeline
from tandem.rtl.gateware.requantizer import Requantizer

_MODES = {"integers": In(1), "requantizes": In(1)}


def output_cycles(config: ChipConfig) -> int:
    """Returns the latency of the output stage."""
    return (3 if config.floats else 2) + MULTIPLY_CYCLES + Requantizer.latency


class OutputLane(Cell):
    """Takes an accumulator a cycle. It adds a channel's bias to an integer and requantizes it, or clamps a float.

    It holds the header's words for `entries` channels.
    """

    def __init__(self, config: ChipConfig, entries: int) -> None:
        self.config, self.entries = config, entries
        addresses = dict.fromkeys(("write_entry", "read_entry"), In(range(entries)))
        header = {"load": In(HEADER_LINES), "header": In(32)}
        super().__init__(_MODES | addresses | header | {"total": In(32), "result": Out(32)})

    def build(self, m: Module) -> None:
        p = Pipeline(m, entry=self.read_entry, integers=self.integers, requantizes=self.requantizes)
        if self.config.floats:
            self._add_or_clamp(m, p)
        else:
            p.step(total=self.total, bias=self._header(m, 0, p.entry))
            p.put(word=(p.total + p.bias)[:32], b=self._header(m, 1, p.entry))
        # A word that is not requantized is multiplied by 1, and not shifted.
        p.step(word=p.word.as_signed(), b=Mux(p.requantizes, p.b, 1))
        product = multiply(m, p.word, Cat(data.View(MULTIPLIER, p.b).multiplier, 0).as_signed())
        p.after(MULTIPLY_CYCLES - 1)
        c, bits = p.c if self.config.floats else self._header(m, 2, p.entry), REQUANTIZATION["shift"].width
        p.step(c=Cat(Mux(p.requantizes, c[:bits], 0), c[bits:]))
        inputs = {"double_rounding": data.View(MULTIPLIER, p.b).double_rounding, "clamps": p.requantizes}
        requantizer = Requantizer().drive(m, product=product, settings=p.c[: REQUANTIZATION.size], **inputs)
        m.d.comb += self.result.eq(requantizer.result)
        assert p.depth + Requantizer.latency == output_cycles(self.config)

    def _header(self, m: Module, line: int, entry: Value) -> Value:
        write = {"en": self.load[line], "addr": self.write_entry, "data": self.header}
        return distributed_ram(m, f"header_{line}", self.entries, entry, **write)

    def _add_or_clamp(self, m: Module, p: Pipeline) -> None:
        """Gives `word`, two stages on. A float from the array is already flushed, and any NaN is the canonical one."""
        b = self._header(m, 1, p.entry)
        p.step(total=self.total, bias=Mux(p.integers, self._header(m, 0, p.entry), 0), b=b, low=floats.flushed(b))
        c, below = self._header(m, 2, p.entry), wire(m, ~p.integers & floats.precedes(p.total, p.low))
        nan = floats.is_nan(p.low) | floats.is_nan(c) | p.total[22:31].all()
        p.step(word=Mux(below, p.low, (p.total + p.bias)[:32]), c=c, high=floats.flushed(c), nan=~p.integers & nan)
        above = wire(m, ~p.integers & floats.precedes(p.high, p.word))
        p.put(word=Mux(p.nan, floats.NAN, Mux(above, p.high, p.word)))


class OutputStage(Block):
    """The output lanes, with a FIFO that holds the headers of `slots` chunks of N.

    Each cycle takes the group of `totals` that has column `lane`. `pop` drops the oldest header.
    """

    def __init__(self, config: ChipConfig, slots: int) -> None:
        self.config, self.slots, self.latency = config, slots, output_cycles(config)
        header = {"header": In(header_signature(config, slots)), "pop": In(1)}
        words = {"totals": In(32).array(config.array), "results": Out(32).array(config.output_lanes)}
        super().__init__(_MODES | header | words | {"lane": In(log2(config.array))})

    def build(self, m: Module) -> None:
        config, header, words, lanes = self.config, self.header, len(self.header.words), self.config.output_lanes
        oldest, group = Signal(range(self.slots), name="oldest"), self.lane[log2(lanes) :]
        m.d.sync += oldest.eq(oldest + self.pop)
        entries = {"write_entry": Cat(header.column[log2(lanes) :], header.slot), "read_entry": Cat(group, oldest)}
        for number, result in enumerate(self.results):
            lane = OutputLane(config, self.slots * config.columns_per_output_lane).drive(
                m,
                **entries,
                **{name: getattr(self, name) for name in _MODES},
                load=Mux(header.column[log2(words) : log2(lanes)] == number // words, header.line, 0),
                header=header.words[number % words],
                total=pick(m, group, list(self.totals)[number::lanes]),
            )
            m.d.comb += result.eq(lane.result)
