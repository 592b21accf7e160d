"""Lays the main program and its subroutines out in one image, with overlays if instruction RAM cannot hold them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from tandem.backends.chip.codegen.emit import KERNEL_LINK
from tandem.backends.chip.codegen.ir import TooLarge
from tandem.isa import binary as abi
from tandem.isa.binary import CONTROL, KERNEL_NOTE, Section
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES, Condition, Opcode, encode

_CONTROL = Section(0, CONTROL)


@dataclass(frozen=True, eq=False)
class Subroutine:
    words: list[int]
    sections: Sequence[tuple[Section, str]] = ()
    """A cascade has a section, with a layer's name, wherever it turns to another layer.

    It has no jumps, so it may be of any length: it fetches itself a page at a time.
    """


@dataclass(frozen=True)
class Code:
    """Straight-line instructions, which end in a call if `callee` is given."""

    words: list[int]
    callee: Subroutine | None = None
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


def lay_out(parts: Sequence[Part], config: ChipConfig) -> tuple[list[int], dict[int, str], list[Section]]:
    """Returns the image (the main program, then each subroutine once), the layer names by word, and the sections.

    If the image is more than instruction RAM holds, the RAM is split. The main program passes through its first eighth
    a page at a time, and a subroutine is fetched into the rest before it is called.
    """
    calls = [part for part in parts if isinstance(part, Code) and part.callee]
    lengths = {call.callee: len(call.callee.words) for call in calls if call.callee}
    draft, room = _Image(parts, lengths, None, None), config.instruction_words
    if len(draft.words) + sum(lengths.values()) > room:
        window = room // 8
        room -= window
        if any(length > room and not x.sections for x, length in lengths.items()):
            raise TooLarge("instruction RAM")
        lengths = {x: _paged(length - 1, room, length) + 1 for x, length in lengths.items()}
        draft = _Image(parts, lengths, window, None, room)
    main = _Image(parts, lengths, draft.window, draft, room)
    words, sections = list(main.words), list(main.sections)
    plain = (call for call in reversed(calls) if call.callee and not call.callee.sections and call.note)
    notes = main.notes | {main.starts[call.callee]: KERNEL_NOTE + call.note for call in plain if call.callee}
    for subroutine, length in lengths.items():
        start = len(words)
        for i, word in enumerate(subroutine.words):
            if start + _paged(i, room, length) > len(words):
                page = len(words) + 1
                words.append(_fetch(page, min(room, start + length - page), main.window or 0, main.window or 0))
            words.append(word)
        for section, name in subroutine.sections:
            sections.append(replace(section, word=start + _paged(section.word, room, length)))
            notes |= {sections[-1].word: name} if name else {}
    return words, notes, sections


def _paged(word: int, room: int, length: int) -> int:
    """Returns a word's position in a subroutine of some length, once each full page ends in a fetch of the next."""
    return word + word // (room - 1) if length > room else word


class _Image:
    """One pass of a two-pass assembly: the draft has the right length, and gives the final pass every address."""

    def __init__(
        self,
        parts: Sequence[Part],
        lengths: Mapping[Subroutine, int],
        window: int | None,
        draft: "_Image | None",
        room: int = 0,
    ) -> None:
        self.lengths, self.window, self.draft, self.room = lengths, window, draft, room
        self.length = len(draft.words) if draft else 0
        self.starts = dict(zip(lengths, accumulate(lengths.values(), initial=self.length), strict=False))
        self.words: list[int] = []
        self.notes: dict[int, str] = {}
        self.sections: list[Section] = []
        self.labels: dict[Label, int] = {}
        self._resident: Subroutine | None = None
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
        if code.callee is None:
            return
        entry, length = self.starts[code.callee], self.lengths[code.callee]
        if self.window is not None:
            if self._resident is not code.callee:
                self._append(_fetch(entry, min(length, self.room), self.window, self._next_pc() + 1))
            entry, self._resident = self.window, code.callee if length <= self.room else None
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
