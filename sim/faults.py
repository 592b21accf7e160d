"""How a program stops when it goes wrong."""

from tandem.errors import TandemError
from tandem.isa.encoding import Fault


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
