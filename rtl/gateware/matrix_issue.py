"""The matrix unit's first stage, which takes its commands and spreads each step of one over cycles.

A step has as many beats as its slowest port needs, and a beat has a turn for each operand that shares a bank.
"""

from typing import Any

from amaranth.hdl import Const, Module, Mux, Signal

from tandem.isa.arithmetic import INTEGERS
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Filter, Format
from tandem.rtl.gateware.commands import convolution_of
from tandem.rtl.gateware.formats import one_hot
from tandem.rtl.gateware.header import command_has_header
from tandem.rtl.gateware.logic import Value, among, choose, log2, pick, record, wire
from tandem.rtl.gateware.pipeline import delay
from tandem.rtl.gateware.result_writer import finishing_cycles, lanes_in_a_beat
from tandem.rtl.gateware.window_generator import WindowGenerator

_EVENTS = ("header", "load_column", "swap", "emits", "stores")
"""These flags of a step are high only in its last cycle."""
_OPERANDS = ("a_row", "b_row", "a_mask", "b_mask", "inside")
_SUMS = ("first_pass", "loads", "line", "to_at", "last_lane", "chunk_ends")


def read_formats(config: ChipConfig) -> tuple[Format, ...]:
    """Returns, for each scale, the format in which a and b are read. It keeps their bits for the unpacker."""
    return (Format.U8, Format.BF16, Format.W32) if config.floats else (Format.U8,)


class IssueStage:
    """Builds `registers`, which say what each cycle reads, loads, multiplies and writes.

    No pass has fewer steps than `shortest_pass`, and the read of sums reaches its bank `lag` cycles after the others.
    """

    def __init__(self, m: Module, config: ChipConfig, unit: Any, *, shortest_pass: int, lag: int) -> None:
        self._m, self._config, self._unit = m, config, unit
        generator = WindowGenerator(config, shortest_pass)
        self._command = x = Signal(generator.layouts.matrix, name="command", reset_less=True)
        with m.If(unit.ready):
            m.d.sync += x.eq(unit.command)
            if config.convolution:
                m.d.sync += x.convolution.eq(Mux(unit.command.convolution.enabled, unit.command.convolution, 0))
        conv, advances = convolution_of(m, generator.layouts, x), Signal(name="advances")
        finishes, starts = wire(m, conv.enabled & ~conv.partial), wire(m, unit.start & ~unit.command.empty)
        self._step = step = generator.gated(enable=advances).drive(m, command=x, start=delay(m, starts)).step

        most_beats = max(config.columns_per_lane, config.columns_per_output_lane)
        self._beats_left, self._turns_left = Signal(range(most_beats), name="beats_left"), Signal(2, name="turns_left")
        self._time_steps(advances, starts, finishes)
        values = {name: advances & getattr(step, name) for name in _EVENTS}
        values |= {name: getattr(step, name) for name in (*_OPERANDS, *_SUMS)}
        values |= self._reads(lag, header=values["header"]) | self._modes(conv)
        values |= {"advances": advances, "finishes": finishes, "final": self._end(advances & step.last, finishes)}
        values["has_header"] = command_has_header(m, config, x, conv)
        self.registers = {name: delay(m, value, name=name) for name, value in values.items()}

    def _end(self, last: Value, finishes: Value) -> Value:
        """Drives `ready`, and returns what is high in a command's last cycle. That waits for the output stage."""
        m, unit, ready = self._m, self._unit, Signal(init=1, name="ready")
        ends = wire(m, last & ~finishes | delay(m, last & finishes, finishing_cycles(self._config), name="finishing"))
        m.d.sync += ready.eq(Mux(unit.start, unit.command.empty, ready | ends))
        m.d.comb += unit.ready.eq(ready)
        return delay(m, unit.start & unit.command.empty | ends, name="last_cycle")

    def _time_steps(self, advances: Value, starts: Value, finishes: Value) -> None:
        """Raises `advances` in each step's last cycle. The first step, which starts the loop nest, has only one."""
        m, config, x, step = self._m, self._config, self._command, self._step
        outputs = {y: config.array // lanes_in_a_beat(config, y) - 1 for y in config.formats}
        words = config.columns_per_lane - 1
        stored = delay(m, Mux(finishes, choose(m, x.to.first.format, outputs), words), name="store_beats")
        # Each of these counts is one less than a power of two, so an OR gives the greatest.
        extra = self._extra_beats(x.a.first.scale) | self._extra_beats(x.b.first.scale)
        extra = wire(m, extra | Mux(step.next_loads, words, 0) | Mux(step.next_stores, stored, 0))
        beats_left, turns_left, running = self._beats_left, self._turns_left, Signal(name="running")
        beats = wire(m, Mux(advances, extra, beats_left - (turns_left == 0))[: len(beats_left)])
        turns = wire(m, (Mux(turns_left == 0, x.step_cycles, turns_left) - 1)[:2])
        goes_on = wire(m, running & ~(advances & step.last))
        m.d.sync += [
            running.eq(starts | goes_on),
            advances.eq(starts | goes_on & (beats == 0) & (turns == 0)),
            beats_left.eq(Mux(goes_on, beats, 0)),
            turns_left.eq(Mux(goes_on, turns, 0)),
        ]

    def _extra_beats(self, scale: Value) -> Value:
        """Returns one less than the beats in which a port reads a chunk of a or b."""
        config = self._config
        return pick(
            self._m, scale, [max(x.size * config.array // config.port_bytes, 1) - 1 for x in read_formats(config)]
        )

    def _reads(self, lag: int, header: Value) -> dict[str, Value]:
        """Sums are read in a beat's last turn. The others take the turns before that reaches a bank."""
        m, x, step = self._m, self._command, self._step
        reads = self._read("sums", step.loads, 0, self._config.columns_per_lane - 1, Format.W32)
        for name, is_second in (("a", 0), ("b", x.a.first.bank == x.b.first.bank)):
            turns = {n: Mux(is_second, (2 - lag) % n, (1 - lag) % n) for n in (2, 3)}
            turn, scale = delay(m, choose(m, x.step_cycles, turns), name=f"{name}_turn"), x[name].first.scale
            format = pick(m, scale, read_formats(self._config))
            reads |= self._read(name, getattr(step, f"read_{name}"), turn, self._extra_beats(scale), format)
        return reads | {"read_b": reads["read_b"] | header}

    def _read(self, name: str, wanted: Value, turn: Value, extra_beats: Value, format: Value) -> dict[str, Value]:
        """Returns whether an operand's port reads, and where. A chunk takes the last beats of its step."""
        at, beat = getattr(self._step, f"{name}_at"), Mux(wanted, self._beats_left & extra_beats, 0)
        address = at.address | beat.shift_left(log2(self._config.port_bytes))
        is_due = (self._beats_left | extra_beats) == extra_beats  # A `<=` is constant on some chips, which fails lint.
        return {
            f"read_{name}": wanted & (self._turns_left == turn) & is_due,
            f"{name}_at": record(self._m, at.shape(), bank=at.bank, address=address, format=format),
        }

    def _modes(self, conv: Value) -> dict[str, Value]:
        """Decodes what holds for a whole command. Pooling multiplies by weights that are the integer 1."""
        m, config, a, b = self._m, self._config, self._command.a.first, self._command.b.first
        unweighted = wire(m, among(conv.function, Filter.SUM, Filter.MAX))
        return {
            "integers": among(a.format, *INTEGERS) if config.floats else Const(1),
            "a_format": one_hot(m, a.format, config.formats),
            "b_format": one_hot(m, Mux(unweighted, Format.U8, b.format), config.formats),
            "a_is_byte": a.scale == 0,
            "b_is_byte": b.scale == 0,
            "a_zero": conv.a_zero,
            "b_zero": conv.b_zero,
            "infinities": self._command.infinities,
            "depthwise": conv.function != Filter.DENSE,
            "unweighted": unweighted,
            "maximum": conv.function == Filter.MAX,
        }
