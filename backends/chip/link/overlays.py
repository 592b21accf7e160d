"""Lays the main program and its subroutines out in one image, with overlays if instruction RAM cannot hold them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from tandem.backends.chip.codegen.emit import KERNEL_LINK
from tandem.backends.chip.codegen.ir import TooLarge
from tandem.compiler.ir.kernel import Kernel
from tandem.isa import binary as abi
from tandem.isa.binary import CONTROL, KERNEL_NOTE, Section
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES, Condition, Opcode, encode

_CONTROL = Section(0, CONTROL)


@dataclass(frozen=True)
class Code:
    """Straight-line instructions, which end in a call if `kernel` is given."""

    words: list[int]
    kernel: Kernel | None = None
    note: str = ""
    section: Section = _CONTROL


class Label:
    """A place in the main program."""


@dataclass(frozen=True)
class Jump:
    to: Label
    unless: tuple[Condition, int, int] | None = None
    """The jump is not taken if this comparison of a register with a number holds."""


Part: TypeAlias = Code | Label | Jump


def lay_out(
    parts: Sequence[Part], subroutines: Mapping[Kernel, list[int]], config: ChipConfig
) -> tuple[list[int], dict[int, str], list[Section]]:
    """Returns the image (the main program, then each subroutine once), the layer names by word, and the sections.

    If the image is more than instruction RAM holds, the RAM is split. The main program passes through its first eighth
    a page at a time, and a subroutine is fetched into the rest before it is called.
    """
    draft = _Image(parts, subroutines, None, None)
    if len(draft.words) + sum(map(len, subroutines.values())) > config.instruction_words:
        window = config.instruction_words // 8
        if max(map(len, subroutines.values()), default=0) > config.instruction_words - window:
            raise TooLarge("instruction RAM")
        draft = _Image(parts, subroutines, window, None)
    main = _Image(parts, subroutines, draft.window, draft)
    calls = (part for part in reversed(parts) if isinstance(part, Code))
    firsts = {main.starts[call.kernel]: KERNEL_NOTE + call.note for call in calls if call.kernel and call.note}
    return main.words + [word for code in subroutines.values() for word in code], main.notes | firsts, main.sections


class _Image:
    """One pass of a two-pass assembly: the draft has the right length, and gives the final pass every address."""

    def __init__(
        self,
        parts: Sequence[Part],
        subroutines: Mapping[Kernel, list[int]],
        window: int | None,
        draft: "_Image | None",
    ) -> None:
        self.subroutines, self.window, self.draft = subroutines, window, draft
        self.length = len(draft.words) if draft else 0
        lengths = accumulate(map(len, subroutines.values()), initial=self.length)
        self.starts = dict(zip(subroutines, lengths, strict=False))
        self.words: list[int] = []
        self.notes: dict[int, str] = {}
        self.sections: list[Section] = []
        self.labels: dict[Label, int] = {}
        self._resident: list[int] | None = None
        for part in parts:
            match part:
                case Label():
                    self.labels[part], self._resident = len(self.words), None
                case Jump():
                    self._jump(part)
                case Code():
                    self._code(part)
        self._append(encode(Opcode.HALT))

    def _code(self, code: Code) -> None:
        self._next_pc()
        self.sections.append(replace(code.section, word=len(self.words)))
        if code.note:
            self.notes[len(self.words)] = code.note
        for word in code.words:
            self._append(word)
        if code.kernel is None:
            return
        entry = self.starts[code.kernel]
        if self.window is not None:
            if self._resident is not self.subroutines[code.kernel]:
                self._append(_fetch(entry, len(self.subroutines[code.kernel]), self.window, self._next_pc() + 1))
            entry, self._resident = self.window, self.subroutines[code.kernel]
        self._go(entry, KERNEL_LINK)

    def _jump(self, jump: Jump) -> None:
        if jump.unless:
            if self.window is not None and self._next_pc() == self.window - 2:  # The next two words share a page.
                self._append(encode(Opcode.ALU))
            condition, register, number = jump.unless
            operands = {"a": {"register": register}, "b": {"immediate": number}}
            self._append(encode(Opcode.BRANCH, function=condition, **operands, target=2))
        self._next_pc()
        target = self.draft.labels[jump.to] if self.draft else len(self.words)
        if self.window is None:
            self._go(target, 0)
        elif target // self.window == len(self.words) // self.window:
            self._go(target % self.window, 0)
        else:
            self._append(self._page(target))

    def _go(self, pc: int, link: int) -> None:
        distance = pc - self._next_pc()
        self._append(encode(Opcode.CALL, link=link, target=distance if self.draft else 0))

    def _page(self, target: int) -> int:
        """Returns the instruction that fetches a word's page and jumps to the word."""
        assert self.window is not None
        first = target - target % self.window
        return _fetch(first, min(self.window, self.length - first), 0, target - first)

    def _next_pc(self) -> int:
        """Returns where in RAM the next word will be. If the page is full, this first emits the fetch of the next."""
        if self.window is None:
            return len(self.words)
        if len(self.words) % self.window == self.window - 1:
            self.words.append(self._page(len(self.words) + 1))
        return len(self.words) % self.window

    def _append(self, word: int) -> None:
        self._next_pc()
        self.words.append(word)


def _fetch(source: int, length: int, first: int, resume: int) -> int:
    address = {"register": abi.PROGRAM_REGISTER, "immediate": source * WORD_BYTES}
    return encode(Opcode.FETCH, address=address, length={"immediate": length}, first=first, resume=resume)
