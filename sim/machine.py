"""The sequencer, and the chip as a host sees it: start it, step or run it, and read its counters."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES, Alu, Condition, Fault, Format, Instruction, Opcode, decode
from tandem.isa.syntax import show_instruction
from tandem.sim import compute, timing
from tandem.sim.faults import ChipFault, CycleLimitError
from tandem.sim.scratchpad import Scratchpad
from tandem.sim.state import State
from tandem.sim.timing import Issue, Scoreboard, Unit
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


class Machine:
    """One chip. Its scratchpad and instruction RAM keep their contents from run to run, as the hardware's do."""

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        self.scratchpad = Scratchpad(config)
        self.ram: list[Instruction | None] = [None] * config.instruction_words
        self.halted = True
        self.trace: list[tuple[int, Issue]] | None = None
        """Set it to a list to collect the address and the timing of every instruction that goes to a unit."""

    def start(self, memory: NDArray[Any], program: int, length: int, arguments: Mapping[int, int]) -> None:
        """Begins a run: fetches as many of the `length` words at `program` as fit, and goes to the first."""
        state = self.state = State(self.config, memory, self.scratchpad, Scoreboard(self.config))
        self._engines = Engines(state)
        for register, number in arguments.items():
            state.assign(register, number)
        self._units: dict[Opcode, Callable[[Instruction], Issue]] = {
            Opcode.LOAD: self._engines.transfer,
            Opcode.STORE: self._engines.transfer,
            Opcode.MATMUL: partial(compute.matmul, state),
            Opcode.VECTOR: partial(compute.vector, state),
            Opcode.REDUCE_ROWS: partial(compute.reduce, state),
            Opcode.REDUCE_COLUMNS: partial(compute.reduce, state),
            Opcode.TRANSPOSE: partial(compute.transpose, state),
        }
        self.halted, self.pc = False, 0
        self._fetch(program, min(length, len(self.ram)), 0)

    @property
    def cycles(self) -> int:
        """Until all that has been dispatched retires."""
        return self.state.scoreboard.drained

    @property
    def busy_cycles(self) -> dict[str, int]:
        return {unit.name.lower(): self.state.scoreboard.queues[unit].busy for unit in Unit}

    def run(self, cycle_limit: int | None = None, on_progress: Callable[[], None] = lambda: None) -> None:
        while not self.halted:
            for _ in range(1024):
                pc = self.pc
                issue = self.step()
                if cycle_limit is not None and (issue.retire if issue else self.state.scoreboard.now) > cycle_limit:
                    unit = f"{issue.unit.name.lower()} unit" if issue else "sequencer"
                    raise CycleLimitError(
                        f"no halt in {cycle_limit} cycles; the {unit} is at word {pc} ({self._text(pc)})"
                    )
                if self.halted:
                    break
            on_progress()

    def step(self) -> Issue | None:
        """Executes one instruction. Returns its timing if it went to a unit."""
        pc = self.pc
        try:
            if not 0 <= pc < len(self.ram) or (x := self.ram[pc]) is None:
                raise ChipFault(Fault.ILLEGAL, "there is no instruction there")
            if (unit := self._units.get(x.opcode)) is None:
                self._sequence(x)
                return None
            issue = self._record(unit(x))
        except ChipFault as fault:
            fault.pc, fault.instruction, self.halted = pc, self._text(pc), True
            raise
        self.pc += 1
        return issue

    def _sequence(self, x: Instruction) -> None:
        state, board = self.state, self.state.scoreboard
        cycles, target = 1, None
        match x.opcode:
            case Opcode.SET:
                state.sticky[x.function] = state.value(x.a)
            case Opcode.ALU:
                state.assign(x.to, _ALU[x.function](state.value(x.a), state.value(x.b)))
                cycles = timing.DIV_CYCLES if x.function is Alu.DIV else 1
            case Opcode.MAD:
                state.assign(x.to, state.value(x.a) * state.value(x.b) + state.value(x.c))
                cycles = timing.MAD_CYCLES
            case Opcode.LOOP | Opcode.NEXT:
                total, step = state.value(x.total), state.value(x.step)
                index = 0 if x.opcode is Opcode.LOOP else state.registers[x.index] + step
                state.assign(x.index, index)
                state.assign(x.tail, min(step, total - index))
                cycles = timing.LOOP_CYCLES
                target = self.pc + x.target if (index < total) == (x.opcode is Opcode.NEXT) else None
            case Opcode.BRANCH:
                target = self.pc + x.target if _CONDITIONS[x.function](state.value(x.a), state.value(x.b)) else None
            case Opcode.CALL:
                state.assign(x.link, self.pc + 1)
                target = self.pc + x.target
            case Opcode.RETURN:
                target = state.value(x.a)
            case Opcode.PEEK:
                block = self.scratchpad.block(state.place(x.word), Format.W32, 1, 1, lanes=1)
                state.assign(x.to, int(block.elements[0, 0]))
                board.now, cycles = max(board.now, board.owners[block.bank][0]), timing.PEEK_CYCLES
            case Opcode.FETCH:
                self._fetch(state.value(x.address), state.value(x.length), x.first)
                self.pc = x.resume
                return
            case Opcode.HALT:
                self.halted = True
        board.now += cycles if target is None else cycles + timing.JUMP_CYCLES
        self.pc = self.pc + 1 if target is None else target

    def _fetch(self, address: int, length: int, first: int) -> None:
        if not 0 <= length <= len(self.ram) - first:
            raise ChipFault(Fault.ILLEGAL, f"{length} words from word {first} do not fit instruction RAM")
        data, issue = self._engines.fetch(address, length)
        words = (int.from_bytes(data[i : i + WORD_BYTES], "little") for i in range(0, len(data), WORD_BYTES))
        self.ram[first : first + length] = map(decode, words)
        self.state.scoreboard.now = self._record(issue).retire + timing.JUMP_CYCLES

    def _record(self, issue: Issue) -> Issue:
        if self.trace is not None:
            self.trace.append((self.pc, issue))
        return issue

    def _text(self, pc: int) -> str:
        instruction = self.ram[pc] if 0 <= pc < len(self.ram) else None
        return " ".join(show_instruction(instruction).split()) if instruction else "not an instruction"
