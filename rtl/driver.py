"""The host's driver. It needs only reads and writes of registers and memory, so it serves a simulation or a board."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from tandem.errors import ConfigError, DeviceError
from tandem.isa import registers
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import REGISTERS, WORD_BYTES, Fault, Unit, decode, signed32
from tandem.isa.faults import ChipFault, CycleLimitError, DeadlockError, describe, position
from tandem.isa.host import Counters, Launch, Mailbox, Trace
from tandem.isa.memory import MemoryModel
from tandem.isa.registers import Control, Register

_POLL_CYCLES = 20_000
_DRAIN_CYCLES = 1_000_000
"""After a stop, dispatched instructions get this many cycles to retire."""
_FAULT_MESSAGES = {
    Fault.ILLEGAL: "it is no instruction, or has fields or counts that are not allowed",
    Fault.BANK: "an operand does not lie within one bank",
    Fault.ALIGNMENT: "an address or a pitch is not aligned",
    Fault.BUS: "memory answered with an error",
    Fault.INDEX: "an index is out of range",
}


class HostPort(Protocol):
    """Access to one chip's registers and memory."""

    def read_register(self, address: int) -> int: ...

    def write_register(self, address: int, word: int) -> None: ...

    def resize(self, size: int) -> None:
        """Provides this many bytes of memory from address 0, keeping their contents."""

    def read(self, address: int, size: int) -> bytes: ...

    def write(self, address: int, data: bytes) -> None: ...

    def wait(self, cycles: int, mailbox: int | None = None) -> None:
        """Returns when the interrupt is high or the word at `mailbox` is not zero, or after about this many cycles."""

    def watch(self, trace: Trace | None) -> None:
        """Until the next call, adds what the core's trace port shows to `trace`."""


@runtime_checkable
class ModelledMemory(Protocol):
    """A port whose memory is a model, and so can be given any timing."""

    def time_memory(self, model: MemoryModel | None) -> None: ...


class Driver:
    """A `host.Chip` on real or simulated hardware. Its configuration is what the chip itself reports."""

    def __init__(self, port: HostPort) -> None:
        self.port = port
        self.mailboxes: list[tuple[Mailbox, HostPort]] = []
        """During a run, these are the mailboxes of all chips on its clock."""
        if (identity := port.read_register(Register.ID)) != registers.IDENTITY:
            raise DeviceError(f"this is no Tandem chip: its ID register holds {identity:#010x}")
        self.config: ChipConfig = registers.config_of(*map(port.read_register, (Register.CONFIG, Register.FEATURES)))
        addresses = registers.counter_addresses(self.config)
        self._addresses = addresses if self.config.counters else {"cycles": addresses["cycles"]}

    def resize(self, size: int) -> None:
        self.require_idle()
        self.port.resize(size)

    def write(self, address: int, data: bytes) -> None:
        self.require_idle()
        self.port.write(address, data)

    def read(self, address: int, size: int) -> bytes:
        return self.port.read(address, size)

    def scalars(self) -> list[int]:
        return [signed32(word) for word in self._words(Register.SCALARS, REGISTERS)]

    def run(
        self, launch: Launch, report: Callable[[int], None] = lambda _: None, trace: Trace | None = None
    ) -> Counters:
        self.start(launch, trace)
        return supervise([self], [launch], report)[0]

    def start(self, launch: Launch, trace: Trace | None = None) -> None:
        self.require_idle()
        if isinstance(self.port, ModelledMemory):
            self.port.time_memory(launch.memory)
        elif launch.memory:
            raise ConfigError(f"this chip has a memory of its own, so it cannot run with the memory {launch.memory}")
        for register in range(1, REGISTERS):
            self.port.write_register(Register.SCALARS + 4 * register, launch.arguments.get(register, 0) % 2**32)
        self.port.write_register(Register.PROGRAM, launch.program)
        self.port.write_register(Register.LENGTH, launch.length)
        self.port.watch(trace)
        self.port.write_register(Register.CONTROL, Control.START)

    def outcome(self, launch: Launch) -> Counters:
        if not (cycles := self.counter("cycles")):
            raise DeviceError("the chip did not start: it has counted no cycle since `start` was written")
        if launch.cycle_limit is not None and cycles > launch.cycle_limit:
            raise CycleLimitError(launch.cycle_limit, self._interrupt(launch))
        self.port.write_register(Register.CONTROL, Control.ACKNOWLEDGE)
        if code := self.status("fault"):
            raise self._fault(Fault(code))
        return {name: self.counter(name) for name in self._addresses}

    def progress(self) -> tuple[int, ...]:
        """Returns counters that stay the same while the chip does nothing but wait for a link."""
        names = (*registers.CAUSE_COUNTERS, "sent_bytes", "received_bytes")
        return tuple(map(self.counter, names))

    def waits(self) -> list[tuple[int, str]]:
        """Stops the chip, and returns the address and the text of its oldest send and its oldest recv."""
        words = [pc for pc in self._words(Register.LINK_PC, 2) if pc < 2**16]
        self._stop()
        return [(pc, self._instruction(pc)) for pc in words]

    def require_idle(self) -> None:
        """Stops any earlier run, since one that was interrupted may still have stores to make."""
        if not self._stop():
            raise DeviceError(
                f"the chip's last run did not stop in {_DRAIN_CYCLES:,} cycles: its memory does not answer, "
                "or an instruction is that long; reset the chip, or load the model again"
            )

    def _stop(self) -> bool:
        """Stops the chip, and returns whether it is now idle."""
        for _ in range(_DRAIN_CYCLES // _POLL_CYCLES):
            if not self.status("running"):
                self.port.write_register(Register.CONTROL, Control.ACKNOWLEDGE)
                return True
            self.port.write_register(Register.CONTROL, Control.STOP)
            self.port.wait(_POLL_CYCLES)
        return False

    def _interrupt(self, launch: Launch) -> str:
        """Stops the chip, and says where it was. The chip runs on for the few cycles that reading this takes."""
        working = [
            (unit, pc) for unit, pc in zip(Unit, self._words(Register.UNIT_PC, len(Unit)), strict=True) if pc < 2**16
        ]
        unit, pc = working[0] if working else (None, self.port.read_register(Register.PC))
        if not self.status("running"):
            return f"the run took {self.counter('cycles')} cycles"
        if not self._stop():  # Instruction RAM cannot be read.
            return position(unit, pc, f"still at work {_DRAIN_CYCLES:,} cycles later")
        program_bytes = min(launch.length, self.config.instruction_words) * WORD_BYTES
        if pc == 0 and unit is Unit.LOAD:
            if not self.config.counters:
                return position(unit, pc, f"the fetch of the program, or {self._instruction(pc)}")
            if self.counter("read_bytes") < program_bytes + self.config.bus_bytes:
                return CycleLimitError.FETCHING
        return position(unit, pc, self._instruction(pc))

    def _fault(self, code: Fault) -> ChipFault:
        registers_set = 3 if code is Fault.INDEX else 1  # Other faults leave the index and its limit unspecified.
        pc, *operands = map(signed32, self._words(Register.FAULT_PC, registers_set))
        fault = ChipFault(code, _FAULT_MESSAGES[code], tuple(operands))
        fault.pc, fault.instruction = pc, self._instruction(pc)
        return fault

    def _instruction(self, pc: int) -> str:
        if not 0 <= pc < self.config.instruction_words:
            return describe(None)
        self.port.write_register(Register.INSPECT, pc)
        parts = self._words(Register.INSTRUCTION, WORD_BYTES // 4)
        return describe(decode(sum(part << 32 * i for i, part in enumerate(parts))))

    def status(self, field: str) -> int:
        return int(registers.STATUS.from_bits(self._read(Register.STATUS))[field])

    def counter(self, name: str) -> int:
        """Reads a counter. The high half is read first, so that a running counter is never overstated."""
        address = self._addresses[name]
        return self._read(address + 4) << 32 | self._read(address)

    def _read(self, register: int) -> int:
        """Serves the mailboxes and reads a register. A read is shorter than a program's poll, so no poll is wasted."""
        for mailbox, port in self.mailboxes:
            mailbox.attend(port)
        return self.port.read_register(register)

    def _words(self, first: int, count: int) -> list[int]:
        return [self.port.read_register(first + 4 * i) for i in range(count)]


def supervise(chips: Sequence[Driver], launches: Sequence[Launch], report: Callable[[int], None]) -> list[Counters]:
    """Serves started chips that share a clock, until all have halted or one faults, times out or deadlocks."""
    running, outcomes, before = dict(enumerate(chips)), dict[int, Counters](), list[tuple[int, ...]]()
    mailboxes = {i: (launch.mailbox, chips[i].port) for i, launch in enumerate(launches) if launch.mailbox}
    for chip in chips:
        chip.mailboxes = list(mailboxes.values())
    try:
        while running:
            number, chip = min(running.items(), key=lambda item: item[0] not in mailboxes)
            limit, mailbox, then = launches[number].cycle_limit, launches[number].mailbox, chip.counter("cycles")
            left = _POLL_CYCLES if limit is None else limit + 1 - then
            chip.port.wait(max(min(left, _POLL_CYCLES), 0), mailbox.address if mailbox else None)
            report(chips[0].counter("matrix_busy") if chip.config.counters else 0)
            for i in [i for i, x in running.items() if not x.status("running") or (i == number and left <= 0)]:
                try:
                    outcomes[i] = running.pop(i).outcome(launches[i])
                except ChipFault as fault:
                    fault.chip = i if len(chips) > 1 else None
                    raise
            if chip.config.links and running and chip.counter("cycles") >= then + _POLL_CYCLES:
                if before == (now := [x.progress() for x in running.values()]):
                    raise DeadlockError(
                        [(i, *wait) for i, x in running.items() for wait in x.waits()], sorted(outcomes)
                    )
                before = now
    finally:
        for chip in chips:
            chip.mailboxes = []
    return [outcomes[i] for i in range(len(chips))]
