"""The units' queues, and the order in which instructions get the banks.

A bank serves instructions like a shop with a ticket machine. An instruction takes a ticket for each of its banks when
it is dispatched, starts once all of them are being served, and moves them on when it retires.
"""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.fifo import SyncFIFO
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit
from tandem.rtl.block import Block, assign
from tandem.rtl.commands import OPERANDS, Layouts, unit_port
from tandem.rtl.dispatcher import dispatch_port
from tandem.rtl.logic import Value, pick, record, split, wire

ENGINES = (Unit.LOAD, Unit.STORE)
PROGRESS = wiring.Signature(
    dict.fromkeys(("started", "retiring", "busy", "blocked", "idle", "in_progress"), Out(1)) | {"pc": Out(16)}
)
"""One unit in this cycle. `pc` is its oldest instruction that has started and not retired."""


class Scoreboard(Block):
    """`full` holds up the dispatcher. `fault` is that of the oldest transfer that has had one since `clear`."""

    def __init__(self, config: ChipConfig) -> None:
        self.config, self.layouts = config, Layouts(config)
        units = {unit.name.lower(): Out(unit_port(self.layouts.commands[unit])) for unit in Unit}
        ports = {"dispatch": In(dispatch_port(self.layouts)), "full": Out(1), "empty": Out(1), "clear": In(1)}
        faults = {"fault": Out(3), "fault_pc": Out(self.layouts.pc), "fault_in_store": Out(1)}
        super().__init__(units | ports | faults | {"progress": Out(PROGRESS).array(len(Unit))})

    def build(self, m: Module) -> None:
        config, layouts, dispatch = self.config, self.layouts, self.dispatch
        ticket = (len(Unit) * config.queue_depth + 1).bit_length()
        taken, serving = ([Signal(ticket, name=f"{x}_{i}") for i in range(config.banks)] for x in ("taken", "serving"))
        dispatched, retired = ({unit: Signal(32, name=x) for unit in ENGINES} for x in ("dispatched", "retired"))
        tickets = wire(m, Cat(pick(m, bank, taken) for bank in split(dispatch.claim.banks, layouts.bank)))
        commands = dict(
            zip(Unit, (dispatch.transfer, dispatch.transfer, dispatch.matrix, dispatch.vector), strict=True)
        )
        pushes, waiting, released, faults = [], [], Signal(0), []
        for unit in Unit:
            name, other = unit.name.lower(), Unit(unit ^ 1)
            port, order = getattr(self, name), {"others": 32 * (unit in ENGINES)}
            entry = {"command": layouts.commands[unit], "claim": layouts.claim, "tickets": OPERANDS * ticket, **order}
            queue, head = _fifo(m, f"{name}_queue", entry, config.queue_depth)
            flight, oldest = _fifo(
                m, f"{name}_flight", {"pc": layouts.pc, "banks": config.banks, **order}, config.banks
            )
            fields = {"claim": dispatch.claim, "tickets": tickets, "others": dispatched.get(other, 0)}
            assign(
                m, queue, w_en=dispatch.units[unit], w_data=record(m, head.shape(), command=commands[unit], **fields)
            )
            pushes.append(wire(m, queue.w_en & queue.w_rdy))

            claims = zip(
                head.claim.named, split(head.claim.banks, layouts.bank), split(head.tickets, ticket), strict=True
            )
            allowed = Cat(~named | (pick(m, bank, serving) == number) for named, bank, number in claims).all()
            if unit in ENGINES:
                allowed &= ~head.claim.wait | ~(retired[other] - head.others)[31]
                m.d.sync += [
                    dispatched[unit].eq(dispatched[unit] + pushes[-1]),
                    retired[unit].eq(retired[unit] + port.done),
                ]
                faults.append(self._first_fault(m, port, oldest, retired[unit]))
            start = wire(m, queue.r_rdy & port.ready & flight.w_rdy & allowed)
            assign(m, port, start=start, command=head.command)
            assign(m, queue, r_en=start)
            leaving = record(m, oldest.shape(), pc=head.claim.pc, banks=self._mask(head.claim), others=head.others)
            assign(m, flight, w_en=start, w_data=leaving, r_en=port.done)
            released |= Mux(port.done, oldest.banks, 0)
            waiting += [queue.r_rdy, flight.r_rdy]
            activity = {
                "busy": start | ~port.ready,
                "blocked": port.ready & queue.r_rdy & ~start,
                "idle": port.ready & ~queue.r_rdy,
            }
            oldest_fields = {"in_progress": flight.r_rdy, "pc": oldest.pc}
            assign(m, self.progress[unit], started=start, retiring=port.done, **activity, **oldest_fields)

        claimed, released = wire(m, Mux(Cat(pushes).any(), self._mask(dispatch.claim), 0)), wire(m, released)
        for counters, steps in ((taken, claimed), (serving, released)):
            m.d.sync += [counter.eq(counter + step) for counter, step in zip(counters, steps, strict=True)]
        assign(m, self, full=(dispatch.units & ~Cat(pushes)).any(), empty=~Cat(waiting).any())
        self._report(m, *faults)

    def _mask(self, claim: Value) -> Value:
        banks = zip(claim.named, split(claim.banks, self.layouts.bank), strict=True)
        a, b, c, d = (named << bank for named, bank in banks)
        return a | b | c | d

    def _first_fault(self, m: Module, port: Any, oldest: Value, number: Value) -> Value:
        fault = Signal(data.StructLayout({"code": 3, "pc": self.layouts.pc, "number": 32, "others": 32}))
        with m.If(self.clear):
            m.d.sync += fault.code.eq(0)
        with m.Elif(port.done & (fault.code == 0)):
            m.d.sync += fault.eq(Cat(port.fault, oldest.pc, number, oldest.others))
        return fault

    def _report(self, m: Module, load: Value, store: Value) -> None:
        in_store = wire(m, store.code.any() & (~load.code.any() | (store.number - load.others)[31]))
        assign(m, self, fault=Mux(in_store, store.code, load.code), fault_pc=Mux(in_store, store.pc, load.pc))
        assign(m, self, fault_in_store=in_store)


def _fifo(m: Module, name: str, fields: dict[str, Any], depth: int) -> tuple[Any, Value]:
    layout = data.StructLayout(fields)
    m.submodules[name] = fifo = SyncFIFO(width=layout.size, depth=depth)
    return fifo, data.View(layout, fifo.r_data)
