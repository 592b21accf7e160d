"""Lays the main program and its subroutines out in one image, with overlays if instruction RAM cannot hold them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tandem.backends.chip.emit import KERNEL_LINK
from tandem.backends.chip.ir import TooLarge
from tandem.compiler.kernel import Kernel
from tandem.isa import binary as abi
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES, Opcode, encode


@dataclass(frozen=True)
class Step:
    """Part of the main program: instructions that set registers, then a call."""

    setup: list[int]
    kernel: Kernel | None
    note: str = ""


def lay_out(
    steps: Sequence[Step], subroutines: Mapping[Kernel, list[int]], config: ChipConfig
) -> tuple[list[int], dict[int, str]]:
    """The main program, then each subroutine once, with the layers that start at each word.

    If that is more than instruction RAM holds, the RAM is split. The main program passes through its first eighth a
    piece at a time, and a subroutine is fetched into the rest before it is called.
    """
    length = sum(len(step.setup) + (step.kernel is not None) for step in steps) + 1
    if length + sum(map(len, subroutines.values())) <= config.instruction_words:
        return _Layout(subroutines, length, window=None).build(steps)
    window = config.instruction_words // 8
    if max(map(len, subroutines.values()), default=0) > config.instruction_words - window:
        raise TooLarge("instruction RAM")
    return _Layout(subroutines, len(_Layout(subroutines, 0, window).main(steps)), window).build(steps)


class _Layout:
    def __init__(self, subroutines: Mapping[Kernel, list[int]], main_length: int, window: int | None) -> None:
        self.subroutines, self.window = subroutines, window
        self.starts = dict(
            zip(subroutines, accumulate(map(len, subroutines.values()), initial=main_length), strict=False)
        )
        self.words: list[int] = []
        self.notes: dict[int, str] = {}
        self.main_length = main_length

    def build(self, steps: Sequence[Step]) -> tuple[list[int], dict[int, str]]:
        words = self.main(steps) + [word for code in self.subroutines.values() for word in code]
        firsts = {
            self.starts[step.kernel]: f"kernel of {step.note}" for step in reversed(steps) if step.kernel and step.note
        }
        return words, self.notes | firsts

    def main(self, steps: Sequence[Step]) -> list[int]:
        resident = None
        for step in steps:
            if step.note:
                self.notes[len(self.words)] = step.note
            for word in step.setup:
                self._append(word)
            if step.kernel is None:
                continue
            entry = self.starts[step.kernel]
            if self.window is not None:
                if resident != step.kernel:
                    self._append(
                        self._fetch(entry, len(self.subroutines[step.kernel]), self.window, self._next_pc() + 1)
                    )
                entry, resident = self.window, step.kernel
            self._append(encode(Opcode.CALL, link=KERNEL_LINK, target=entry - self._next_pc()))
        self._append(encode(Opcode.HALT))
        return self.words

    def _next_pc(self) -> int:
        """Where in RAM the next word will be. If the window is full, this first emits the fetch of the next piece."""
        if self.window is None:
            return len(self.words)
        if len(self.words) % self.window == self.window - 1:
            following = len(self.words) + 1
            self.words.append(self._fetch(following, min(self.window, self.main_length - following), 0, 0))
        return len(self.words) % self.window

    def _append(self, word: int) -> None:
        self._next_pc()
        self.words.append(word)

    @staticmethod
    def _fetch(source: int, length: int, first: int, resume: int) -> int:
        address = {"register": abi.PROGRAM_REGISTER, "immediate": source * WORD_BYTES}
        return encode(Opcode.FETCH, address=address, length={"immediate": length}, first=first, resume=resume)
