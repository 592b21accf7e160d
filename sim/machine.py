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
        state, board = self.state, self.state.scoreboard
        block = self.scratchpad.block(state.place(x.word), Format.W32, 1, 1, lanes=1)
        state.assign(x.to, int(block.elements[0, 0]))
        board.now = max(board.now, board.owners[block.bank][0])
        self._advance(timing.PEEK_CYCLES)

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
        self.state.scoreboard.now = self._record(issue).retire + timing.JUMP_CYCLES

    def _record(self, issue: Issue) -> Issue:
        if self.trace is not None:
            self.trace.append((self.pc, issue))
        return issue

    def _text(self, pc: int) -> str:
        instruction = self.ram[pc] if 0 <= pc < len(self.ram) else None
        return " ".join(show_instruction(instruction).split()) if instruction else "not an instruction"
