"""How a program stops when it goes wrong."""

from tandem.errors import TandemError
from tandem.isa.encoding import Fault, Instruction, Unit
from tandem.isa.syntax import show_instruction


class ChipFault(TandemError):
    """The oldest instruction that faulted. What memory holds afterwards is unspecified."""

    def __init__(self, fault: Fault, detail: str, operands: tuple[int, ...] = ()) -> None:
        super().__init__(detail)
        self.fault, self.detail, self.operands = fault, detail, operands
        self.pc = 0
        self.instruction = ""

    def __str__(self) -> str:
        return f"the chip stopped with a {self.fault.name} fault at word {self.pc} ({self.instruction}): {self.detail}"


class CycleLimitError(TandemError):
    """A program ran for longer than it was allowed to."""

    def __init__(self, limit: int, unit: Unit | None, pc: int, instruction: str) -> None:
        place = "sequencer" if unit is None else f"{unit.name.lower()} unit"
        super().__init__(f"no halt in {limit} cycles; the {place} is at word {pc} ({instruction})")


def describe(instruction: Instruction | None) -> str:
    return " ".join(show_instruction(instruction).split()) if instruction else "not an instruction"
