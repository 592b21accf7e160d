"""Compares two runs of one binary, instruction by instruction."""

from itertools import zip_longest
from typing import NamedTuple

from tandem.isa.encoding import Unit
from tandem.isa.faults import describe
from tandem.isa.host import Launch, Span, Trace
from tandem.sim.machine import Machine


class Divergence(NamedTuple):
    """The first instruction at which two traces differ."""

    unit: Unit
    number: int
    """This is its index among the unit's instructions, from 0."""
    spans: tuple[Span | None, Span | None]

    @property
    def cycle(self) -> int:
        """Returns the first cycle in which the runs differ."""
        a, b = self.spans
        if a and b and a[:2] == b[:2]:
            return min(a.retire, b.retire)
        return min(span.start for span in self.spans if span)


def first_divergence(a: Trace, b: Trace) -> Divergence | None:
    firsts = []
    for unit in Unit:
        pairs = enumerate(zip_longest(a.get(unit, ()), b.get(unit, ())))
        if first := next((Divergence(unit, i, pair) for i, pair in pairs if pair[0] != pair[1]), None):
            firsts.append(first)
    return min(firsts, key=lambda divergence: divergence.cycle, default=None)


def instruction_at(divergence: Divergence, machine: Machine, launch: Launch) -> str:
    """Disassembles the diverging instruction. It reruns the program, since overlays reuse instruction RAM."""
    machine.start(launch, trace := Trace())
    text = "the first fetch"
    while len(trace.get(divergence.unit, ())) <= divergence.number:
        if machine.halted:
            return "past the end of the program"
        text = describe(machine.ram[machine.pc])
        machine.step()
    return text
