"""The banked scratchpad, and the rules that an operand in it must keep."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.isa.arithmetic import STORAGE, Words, narrow, widen
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Fault, Format
from tandem.isa.faults import ChipFault


@dataclass(frozen=True)
class BankView:
    """An operand: rows of elements within one bank."""

    bank: int
    start: int
    end: int
    format: Format
    elements: NDArray[Any]

    def read(self) -> Words:
        return widen(self.elements, self.format)

    def write(self, words: Words) -> None:
        self.elements[...] = narrow(words, self.format)

    def require_disjoint(self, source: "BankView", *, or_same: bool = False) -> None:
        """Faults on an overlap, since the hardware may write a destination while it still reads a source."""
        if self.start >= source.end or source.start >= self.end:
            return
        mine, theirs = ((block.start, block.elements.shape, block.elements.strides) for block in (self, source))
        if not or_same or mine != theirs:
            raise ChipFault(Fault.OVERLAP, "its destination partly overlaps a source")


class Scratchpad:
    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        self.bytes = np.zeros(config.scratchpad_bytes, np.uint8)
        self.block = lru_cache(maxsize=4096)(self._block)

    def bank_of(self, start: int, end: int) -> int:
        bank = start // self.config.bank_bytes
        if not 0 <= bank < self.config.banks:
            raise ChipFault(Fault.BANK, f"there is no bank {bank}; the chip has {self.config.banks}")
        if end > (bank + 1) * self.config.bank_bytes:
            raise ChipFault(Fault.BANK, f"scratchpad bytes {start} to {end} do not lie within one bank")
        return bank

    def _block(
        self, start: int, format: Format, rows: int, columns: int, pitch: int = 0, *, lanes: int = 0
    ) -> BankView:
        """Returns an operand whose start and `pitch` must be multiples of `lanes` elements, by default a chunk."""
        size, lanes = format.size, lanes or self.config.array
        pitch = pitch % 2**32 if rows > 1 else 0
        if start % (lanes * size) or pitch % lanes:
            raise ChipFault(
                Fault.ALIGNMENT, f"scratchpad address {start} and pitch {pitch} must be whole {lanes}-element chunks"
            )
        end = start + ((rows - 1) * pitch + columns) * size
        bank = self.bank_of(start, end)
        elements = np.ndarray((rows, columns), STORAGE[format], self.bytes.data, start, (pitch * size, size))
        return BankView(bank, start, end, format, elements)
