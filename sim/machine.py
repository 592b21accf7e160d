"""The sequencer, and the chip as a host sees it: start it, step or run it, and read its counters."""

import operator
from collections.abc import Callable
from functools import partial

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES, Alu, Condition, Fault, Instruction, Opcode, Unit, decode
from tandem.isa.faults import ChipFault, CycleLimitError, describe, position
from tandem.isa.host import Counters, HostMemory, Launch, Span, Trace
from tandem.isa.registers import COUNTERS
from tandem.sim import compute, timing
from tandem.sim.scratchpad import Scratchpad
from tandem.sim.state import State
from tandem.sim.timing import Issue, Scoreboard
from tandem.sim.transfers import Engines

_ALU: dict[Alu, Callable[[int, int], int]] = {
    Alu.ADD: operator.add,
    Alu.SUB: operator.sub,
    Alu.MIN: min,
    Alu.MAX: max,
    Alu.AND: operator.and_,
    Alu.OR: operator.or_,
    Alu.XOR: operator.xor,
    Alu.SHL: lambda a, b: a << (b & 31),
    Alu.SAR: lambda a, b: a >> (b & 31),
    Alu.DIV: lambda a, b: a // b if b else 0,
}
_CONDITIONS = {
    Condition.EQ: operator.eq,
    Condition.NE: operator.ne,
    Condition.LT: operator.lt,
    Condition.GE: operator.ge,
}


class Machine(HostMemory):
    """A `host.Chip`. Its scratchpad and instruction RAM keep their contents from run to run, as the hardware's do."""

    def __init__(self, config: ChipConfig) -> None:
        super().__init__()
        self.config = config
        self.scratchpad = Scratchpad(config)
        self.ram: list[Instruction | None] = [None] * config.instruction_words
        self._scalar: dict[Opcode, Callable[[Instruction], None]] = {
            Opcode.HALT: self._halt,
            Opcode.ALU: self._alu,
            Opcode.MAD: self._mad,
            Opcode.BRANCH: self._branch,
            Opcode.CALL: self._call,
            Opcode.RETURN: self._return,
            Opcode.LOOP: self._loop,
            Opcode.NEXT: self._loop,
            Opcode.SET: self._set,
            Opcode.PEEK: self._peek,
            Opcode.FETCH: self._overlay,
        }
        self.halted = True

    def start(self, launch: Launch, trace: Trace | None = None) -> None:
        """Begins a run: fetches as much of the program as fits, and goes to its first word."""
        state = self.state = State(self.config, self.memory, self.scratchpad, Scoreboard(self.config))
        self._engines = Engines(state)
        for register, number in launch.arguments.items():
            state.assign(register, number)
        self._units: dict[Opcode, Callable[[Instruction], Issue]] = {
            Opcode.LOAD: self._engines.transfer,
            Opcode.STORE: self._store_tile,
            Opcode.MATMUL: partial(compute.matmul, state),
            Opcode.VECTOR: partial(compute.vector, state),
            Opcode.REDUCE_ROWS: partial(compute.reduce, state),
            Opcode.REDUCE_COLUMNS: partial(compute.reduce, state),
            Opcode.TRANSPOSE: partial(compute.transpose, state),
        }
        self.halted, self.pc, self._trace, self._mailbox = False, 0, trace, launch.mailbox
        self._fetch(launch.program, min(launch.length, len(self.ram)), 0)

    def run(
        self, launch: Launch, report: Callable[[int], None] = lambda _: None, trace: Trace | None = None
    ) -> Counters:
        self.start(launch, trace)
        board, limit = self.state.scoreboard, launch.cycle_limit
        if limit is not None and board.now > limit:
            raise CycleLimitError(limit, CycleLimitError.FETCHING)
        while not self.halted:
            for _ in range(1024):
                pc = self.pc
                issue = self.step()
                if limit is not None and (issue.retire if issue else board.now) > limit:
                    raise CycleLimitError(limit, position(issue.unit if issue else None, pc, self._text(pc)))
                if self.halted:
                    break
            report(board.queues[Unit.MATRIX].busy)
        return self.counters()

    def counters(self) -> Counters:
        """As they will stand once all that has been dispatched retires."""
        board = self.state.scoreboard
        cycles, busy, blocked = board.drained, [q.busy for q in board.queues], [q.blocked for q in board.queues]
        idle = [cycles - a - b for a, b in zip(busy, blocked, strict=True)]
        return dict(zip(COUNTERS, [cycles, *self.state.traffic.values(), *busy, *blocked, *idle], strict=True))

    def scalars(self) -> list[int]:
        return list(self.state.registers)

    def step(self) -> Issue | None:
        """Executes one instruction. Returns its timing if it went to a unit."""
        pc = self.pc
        try:
            if not 0 <= pc < len(self.ram) or (x := self.ram[pc]) is None:
                raise ChipFault(Fault.ILLEGAL, "there is no instruction there")
            if (unit := self._units.get(x.opcode)) is None:
                self._scalar[x.opcode](x)
                return None
            issue = self._record(unit(x))
        except ChipFault as fault:
            fault.pc, fault.instruction, self.halted = pc, self._text(pc), True
            raise
        self.pc += 1
        return issue

    def _advance(self, cycles: int, target: int | None = None) -> None:
        self.state.scoreboard.now += cycles if target is None else cycles + timing.JUMP_CYCLES
        self.pc = self.pc + 1 if target is None else target

    def _store_tile(self, x: Instruction) -> Issue:
        """The reference host answers a request at once: the clock stands while it works."""
        issue = self._engines.transfer(x)
        if self._mailbox:
            self._mailbox.attend(self)
        return issue

    def _set(self, x: Instruction) -> None:
        self.state.sticky[x.function] = self.state.value(x.a)
        self._advance(1)

    def _alu(self, x: Instruction) -> None:
        state = self.state
        state.assign(x.to, _ALU[x.function](state.value(x.a), state.value(x.b)))
        self._advance(timing.DIV_CYCLES if x.function is Alu.DIV else 1)

    def _mad(self, x: Instruction) -> None:
        state = self.state
        state.assign(x.to, state.value(x.a) * state.value(x.b) + state.value(x.c))
        self._advance(timing.MAD_CYCLES)

    def _loop(self, x: Instruction) -> None:
        """LOOP jumps out if there is no trip, and NEXT jumps back if there is another."""
        state, again = self.state, x.opcode is Opcode.NEXT
        total, step = state.value(x.total), state.value(x.step)
        index = state.registers[x.index] + step if again else 0
        state.assign(x.index, index)
        state.assign(x.tail, min(step, total - index))
        self._advance(timing.LOOP_CYCLES, self.pc + x.target if (index < total) == again else None)

    def _branch(self, x: Instruction) -> None:
        taken = _CONDITIONS[x.function](self.state.value(x.a), self.state.value(x.b))
        self._advance(1, self.pc + x.target if taken else None)

    def _call(self, x: Instruction) -> None:
        self.state.assign(x.link, self.pc + 1)
        self._advance(1, self.pc + x.target)

    def _return(self, x: Instruction) -> None:
        self._advance(1, self.state.value(x.a))

    def _peek(self, x: Instruction) -> None:
        self.state.scoreboard.now = self._record(compute.peek(self.state, x)).retire + timing.DISPATCH_CYCLES
        self._advance(1)

    def _overlay(self, x: Instruction) -> None:
        self._fetch(self.state.value(x.address), self.state.value(x.length), x.first)
        self.pc = x.resume

    def _halt(self, x: Instruction) -> None:
        self.halted = True
        self._advance(1)

    def _fetch(self, address: int, length: int, first: int) -> None:
        if not 0 <= length <= len(self.ram) - first:
            raise ChipFault(Fault.ILLEGAL, f"{length} words from word {first} do not fit instruction RAM")
        data, issue = self._engines.fetch(address, length)
        words = (int.from_bytes(data[i : i + WORD_BYTES], "little") for i in range(0, len(data), WORD_BYTES))
        self.ram[first : first + length] = map(decode, words)
        self.state.scoreboard.now = self._record(issue).retire + timing.JUMP_CYCLES + timing.DISPATCH_CYCLES

    def _record(self, issue: Issue) -> Issue:
        if self._trace is not None:
            self._trace.setdefault(issue.unit, []).append(Span(self.pc, issue.start, issue.retire))
        return issue

    def _text(self, pc: int) -> str:
        return describe(self.ram[pc] if 0 <= pc < len(self.ram) else None)
