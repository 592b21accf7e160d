"""The errors with which a chip's run can stop."""

from collections.abc import Iterable

from tandem.errors import TandemError
from tandem.isa.encoding import Fault, Instruction, Unit
from tandem.isa.syntax import show_instruction


class ChipFault(TandemError):
    """A fault, reported for the oldest instruction that raised one. Memory's contents are then unspecified."""

    def __init__(self, fault: Fault, detail: str, operands: tuple[int, ...] = ()) -> None:
        super().__init__(detail)
        self.fault, self.detail, self.operands = fault, detail, operands
        self.pc = 0
        self.instruction = ""
        self.chip: int | None = None
        """This is the chip's number, if it is one of several."""

    def __str__(self) -> str:
        kind = f"{'an' if self.fault.name[0] in 'AEIOU' else 'a'} {self.fault.name} fault"
        chip = "the chip" if self.chip is None else f"chip {self.chip}"
        return f"{chip} stopped with {kind} at word {self.pc} ({self.instruction}): {self.detail}"


class CycleLimitError(TandemError):
    """A program ran for longer than it was allowed to."""

    FETCHING = "the chip is still fetching its program"

    def __init__(self, limit: int, state: str) -> None:
        super().__init__(f"no halt by cycle {limit}; {state}")


class DeadlockError(TandemError):
    """Every chip that has not halted waits for a link."""

    def __init__(self, waits: Iterable[tuple[int, int, str]], halted: Iterable[int]) -> None:
        """Each wait is a chip, and the word and the text of its oldest send or recv."""
        self.waits = tuple(waits)
        states = [f"chip {chip} waits at word {pc} ({instruction})" for chip, pc, instruction in self.waits]
        states += (f"chip {chip} has halted" for chip in halted)
        super().__init__("deadlock, since the sends and receives do not match:\n  " + "\n  ".join(states))


def position(unit: Unit | None, pc: int, instruction: str) -> str:
    return f"the {'sequencer' if unit is None else f'{unit.name.lower()} unit'} is at word {pc} ({instruction})"


def describe(instruction: Instruction | None) -> str:
    return " ".join(show_instruction(instruction).split()) if instruction else "not an instruction"
