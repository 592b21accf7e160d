"""The matrix unit's write port, which takes a line of sums in as many beats as the port or the output lanes need."""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.arithmetic import INTEGERS
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Format
from tandem.rtl.gateware import scratchpad
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.formats import narrow_cycles
from tandem.rtl.gateware.header import header_signature
from tandem.rtl.gateware.logic import Value, among, at_most, choose, log2, pick, record, split, wire
from tandem.rtl.gateware.operands import WORDS, OperandWriter, place_layout
from tandem.rtl.gateware.output_stage import OutputStage, output_cycles
from tandem.rtl.gateware.pipeline import Pipeline, delay


def lanes_in_a_beat(config: ChipConfig, format: Format) -> int:
    """Returns how many columns the output stage writes in a cycle."""
    return min(config.output_lanes, config.port_bytes // format.size)


def finishing_cycles(config: ChipConfig) -> int:
    """Returns how much later, at most, the last beat of a line is written if it goes through the output stage."""
    more_beats = max(config.columns_per_output_lane - config.columns_per_lane, 0)
    return 1 + output_cycles(config) + narrow_cycles(config.formats) + more_beats


class ResultWriter(Block):
    """Writes the columns up to `last_lane` of `totals`, which come a cycle after `en` and its other inputs.

    With `finishes` they go through the output stage, whose FIFO holds `slots` headers, and `pops_header` drops
    the oldest. The next `en` must wait for the beats of this one, and one without `finishes` for the output stage.
    """

    def __init__(self, config: ChipConfig, slots: int) -> None:
        self.config, self.slots = config, slots
        self.latency = 1 + config.columns_per_lane
        """The last beat is at the port this many cycles after an `en` without `finishes`."""
        flags = dict.fromkeys(("en", "finishes", "integers", "pops_header"), In(1))
        inputs = {"at": In(place_layout(config)), "last_lane": In(log2(config.array))}
        inputs |= {"totals": In(32).array(config.array), "header": In(header_signature(config, slots))}
        super().__init__(flags | inputs | {"port": Out(scratchpad.write_port(config, config.port_bytes))})

    def build(self, m: Module) -> None:
        config, p = self.config, self._beats(m)
        held = delay(m, list(self.totals), enable=delay(m, self.en, name="holds"), name="held")
        words = [*self.totals[: config.lanes], *held[config.lanes :]]
        at = record(m, p.at.shape(), bank=p.at.bank, address=p.at.address | p.lane.shift_left(2))
        writer = OperandWriter(config, config.array, WORDS)
        port = writer.drive(m, en=p.en & ~p.finishes, at=at, mask=p.mask, words=words).port
        fields = {name: getattr(port, name) for name in port.signature.members}
        if config.convolution:
            outputs = self._outputs(m, p, held).port
            fields = {name: Mux(outputs.en, getattr(outputs, name), x) for name, x in fields.items()}
        assign(m, self.port, **{name: delay(m, x, name=f"write_{name}") for name, x in fields.items()})

    def _beats(self, m: Module) -> Pipeline:
        """Gives each beat's first `lane`, from the cycle of the totals on."""
        config, bits = self.config, len(self.last_lane)
        spans = {x: lanes_in_a_beat(config, x) - 1 for x in config.formats}
        given = {name: getattr(self, name) for name in ("at", "finishes", "integers", "pops_header")}
        given["mask"] = Cat(at_most(lane, self.last_lane) for lane in range(config.array))
        given["span"] = Mux(self.finishes, choose(m, self.at.format, spans), config.lanes - 1)
        p = Pipeline(m, **{name: delay(m, x, enable=self.en, name=name) for name, x in given.items()})
        en, lane = Signal(name="writing"), Signal(bits, name="lane", reset_less=True)
        last_lane = wire(m, (lane | p.span)[:bits])
        m.d.sync += [en.eq(self.en | en & ~last_lane.all()), lane.eq(Mux(self.en, 0, last_lane + 1))]
        p.put(en=en, lane=lane, pop=en & p.pops_header & last_lane.all())
        return p

    def _outputs(self, m: Module, p: Pipeline, totals: list[Value]) -> OperandWriter:
        config, lanes = self.config, self.config.output_lanes
        offset = choose(m, p.at.format, {x: p.lane.shift_left(log2(x.size)) for x in config.formats})
        p.step(
            en=p.en & p.finishes,
            at=record(m, p.at.shape(), bank=p.at.bank, address=p.at.address | offset, format=p.at.format),
            mask=pick(m, p.lane[log2(lanes) :], split(p.mask, lanes)),
            requantizes=among(p.at.format, *INTEGERS),
        )
        inputs = {name: getattr(p, name) for name in ("lane", "integers", "requantizes", "pop")}
        stage = OutputStage(config, self.slots).drive(m, totals=totals, **inputs)
        wiring.connect(m, wiring.flipped(self.header), stage.header)
        p.after(stage.latency)
        writer = OperandWriter(config, lanes, config.formats, config.port_bytes)
        writer.drive(m, en=p.en, at=p.at, mask=p.mask, words=list(stage.results))
        return writer
