"""The loop-nest counter of the matrix and vector units."""

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Module, Mux, Signal

from tandem.rtl.gateware.logic import Value, choose, wire
from tandem.rtl.gateware.pipeline import delay


class LoopCounter:
    """Takes a unit's commands, and steps through each one's loop nest. A step lasts the command's `step_cycles`."""

    def __init__(self, m: Module, port: Any) -> None:
        self._m, self._port = m, port
        self.command = delay(m, port.command, enable=port.ready, name="command")
        self._working, self._iterating, self._phase = Signal(), Signal(), Signal(2)
        self.step = Signal()
        """This is high in the last cycle of each step."""
        self.iterating = wire(m, self._iterating & ~self.command.empty)
        """This is high while the step belongs to the loops, and not to the flush after them."""
        self.final = Signal()
        """This is high in the last cycle of the command."""

    def loop(self, indices: Sequence[Value], lasts: Sequence[Value], flush: Value, paused: Value = 0) -> None:
        """Counts the indices, innermost first, each from 0 to its last. `flush` more steps follow.

        The indices hold in any step that is `paused`.

        `lasts` come from the command that is on offer at the port. Comparisons are made a cycle early, which keeps them
        out of the critical path to `ready`.
        """
        m, port, carry = self._m, self._port, self.step & self.iterating & (paused == 0)
        for index, offered in zip(indices, lasts, strict=True):
            last, end = delay(m, offered, enable=port.ready, name="last"), Signal()
            with m.If(carry):
                m.d.sync += [index.eq(Mux(end, 0, index + 1)), end.eq(Mux(end, last == 0, index + 1 == last))]
            with m.If(port.ready):
                m.d.sync += end.eq(offered == 0)
            carry = wire(m, carry & end)
        left = Signal(len(flush))
        ended = Mux(self._iterating, self.command.empty | carry & (flush == 0), left == 1)
        m.d.comb += [self.final.eq(self.step & ended), port.ready.eq(~self._working | self.final)]
        steps_next = self.command.step_cycles == Mux(self.step, 1, self._phase + 2)
        m.d.sync += [
            self.step.eq(Mux(port.ready, port.start & (port.command.step_cycles == 1), steps_next)),
            self._phase.eq(Mux(self.step, 0, self._phase + self._working)),
            self._working.eq(port.start | ~port.ready),
            self._iterating.eq(port.start | self._iterating & ~carry & ~self.final),
            left.eq(Mux(self._iterating, flush, left - self.step)),
        ]

    def read_slot(self, rank: Value, lag: int) -> Value:
        """Is high when the first (rank 0) or second operand in a bank may read. The third reads `lag` cycles later."""
        m, step_cycles = self._m, self.command.step_cycles
        phase = choose(m, step_cycles, {n: Mux(rank, (lag + 1) % n, lag % n) for n in (2, 3)})
        return self._working & (self._phase == phase)
