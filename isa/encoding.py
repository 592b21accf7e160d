"""The instruction encodings. Each layout is declared once, here, for all that reads or writes instructions."""

from collections.abc import Mapping
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

from amaranth.hdl import Shape, signed, unsigned
from amaranth.lib import data

from tandem.errors import AssemblyError

WORD_BYTES = 16
OPCODE_BITS = 5
REGISTERS = 64
"""The sequencer has this many scalar registers, of which r0 is always zero."""
ALIGNED_BITS = 17
"""An aligned integer in the matrix array has a sign and this many bits of magnitude."""
BLOCK_BYTES = 128
"""A link moves data in blocks of this size."""
HEADER_LINES = 3
"""A convolution's header has this many words for each output channel: a bias, and the output stage's b and c."""
SLIDING_TAPS = 8
"""A column of the array holds at most this many taps of a sliding window."""
TABLE_BYTES = 256


class Opcode(IntEnum):
    """The opcodes. 0 is illegal, so that a jump into blank memory faults."""

    HALT = 1
    ALU = 2
    MAD = 3
    BRANCH = 4
    CALL = 5
    RETURN = 6
    LOOP = 7
    NEXT = 8
    SET = 9
    PEEK = 10
    FETCH = 16
    LOAD = 17
    STORE = 18
    MATMUL = 19
    VECTOR = 20
    REDUCE_ROWS = 21
    REDUCE_COLUMNS = 22
    TRANSPOSE = 23
    SEND = 24
    RECV = 25
    SYNC = 26
    CONV = 27
    LOOKUP = 28


class Unit(IntEnum):
    LOAD = 0
    STORE = 1
    MATRIX = 2
    VECTOR = 3


UNITS = {
    Opcode.PEEK: Unit.VECTOR,
    Opcode.FETCH: Unit.LOAD,
    Opcode.LOAD: Unit.LOAD,
    Opcode.STORE: Unit.STORE,
    Opcode.MATMUL: Unit.MATRIX,
    Opcode.VECTOR: Unit.VECTOR,
    Opcode.REDUCE_ROWS: Unit.VECTOR,
    Opcode.REDUCE_COLUMNS: Unit.VECTOR,
    Opcode.TRANSPOSE: Unit.VECTOR,
    Opcode.CONV: Unit.MATRIX,
    Opcode.LOOKUP: Unit.VECTOR,
}
"""These opcodes are dispatched to a unit. The sequencer runs all others itself, except those of the links."""
MESSAGES = (Opcode.SEND, Opcode.RECV)
LINK_OPCODES = (*MESSAGES, Opcode.SYNC)


class Alu(IntEnum):
    ADD = 0
    SUB = 1
    MIN = 2
    MAX = 3
    AND = 4
    OR = 5
    XOR = 6
    SHL = 7
    SAR = 8
    DIV = 9


class Condition(IntEnum):
    EQ = 0
    NE = 1
    LT = 2
    GE = 3


class Lane(IntEnum):
    """What a vector lane computes. Functions from 48 up take three operands, from 16 up two, and from 1 up one."""

    IOTA = 0
    MOVE = 1
    ITOF = 2
    FTOI = 3
    EXP2 = 4
    LOG2 = 5
    RECIP = 6
    RSQRT = 7
    FADD = 16
    FSUB = 17
    FMUL = 18
    FMAX = 19
    FMIN = 20
    FLT = 21
    FLE = 22
    FEQ = 23
    IADD = 24
    ISUB = 25
    IMUL = 26
    IMAX = 27
    IMIN = 28
    ILT = 29
    IEQ = 30
    AND = 32
    OR = 33
    XOR = 34
    SHL = 35
    SHR = 36
    SAR = 37
    FSCALE = 38
    COPYSIGN = 39
    FABSMIN = 40
    FMA = 48
    FNMA = 49
    SELECT = 50
    RESCALE = 51
    REQUANTIZE = 52

    @cached_property
    def arity(self) -> int:
        if self >= Lane.FMA:
            return 3
        return 2 if self >= Lane.FADD else min(self, 1)


FUSED_STEPS = (Lane.FSCALE, Lane.COPYSIGN, Lane.FABSMIN)
FLOAT_FUNCTIONS = (*(x for x in Lane if Lane.ITOF <= x <= Lane.FEQ), *FUSED_STEPS, Lane.FMA, Lane.FNMA)


class Reduction(IntEnum):
    """The lane functions that rows and columns can be reduced by, under the same numbers."""

    FADD = Lane.FADD
    FMAX = Lane.FMAX
    FMIN = Lane.FMIN
    IADD = Lane.IADD
    IMAX = Lane.IMAX
    IMIN = Lane.IMIN


class Filter(IntEnum):
    """What a convolution makes of each window. All but the first treat each channel by itself."""

    DENSE = 0
    DEPTHWISE = 1
    SUM = 2
    MAX = 3


class Format(IntEnum):
    """How an element lies in the scratchpad. Lanes work on 32-bit words: reading widens, and writing narrows."""

    W32 = 0
    BF16 = 1
    F16 = 2
    I8 = 3
    U8 = 4
    E4M3 = 5
    E5M2 = 6

    @cached_property
    def size(self) -> int:
        """Returns the bytes in one element."""
        return {Format.W32: 4, Format.BF16: 2, Format.F16: 2}.get(self, 1)


class Mode(IntEnum):
    """An operand's broadcast mode, which says which of its elements serves position (row, column)."""

    TILE = 0
    ROW = 1
    COLUMN = 2
    SCALAR = 3


class Sticky(IntEnum):
    """Registers that keep their value until set again. An instruction copies those it uses when it is dispatched."""

    TO_PITCH = 0
    A_PITCH = 1
    B_PITCH = 2
    C_PITCH = 3
    TILE_ROW = 4
    TILE_PLANE = 5
    DRAM_ROW = 6
    DRAM_PLANE = 7
    INDEX_STRIDE = 8
    INDEX_LIMIT = 9
    INDEX_PLANE = 10
    FIRST_PLANE = 11
    END_PLANE = 12
    FIRST_ROW = 13
    END_ROW = 14
    FIRST_COLUMN = 15
    END_COLUMN = 16
    WIDTH = 17
    TO_ROW = 18
    A_ROW = 19
    IMAGE_ROWS = 20
    IMAGE_COLUMNS = 21
    TOP = 22
    LEFT = 23
    SPLIT_ROW = 24
    WINDOW_Y = 25
    WINDOW_X = 26
    A_ZERO = 27
    B_ZERO = 28


class Fault(IntEnum):
    ILLEGAL = 1
    BANK = 2
    ALIGNMENT = 3
    BUS = 4
    INDEX = 5
    OVERLAP = 6
    ORDER = 7


class Choice(data.StructLayout):  # type: ignore[misc]
    """A field that holds a member of an enumeration, with room for more."""

    def __init__(self, choices: type[IntEnum], bits: int) -> None:
        super().__init__({"code": bits})
        self.choices = choices


REGISTER = unsigned(6)
FLAG = unsigned(1)
TARGET = signed(17)
"""A jump's target is a distance in instructions from the jump."""
WORD_INDEX = NUMBER = unsigned(16)
VALUE = data.StructLayout({"register": REGISTER, "immediate": signed(32)})
"""A value is a register plus an immediate."""
COUNT = data.StructLayout({"in_register": FLAG, "number": unsigned(10)})
"""A count is an immediate, or the number of a register."""

_PLACE = {"bank": unsigned(5), "line": unsigned(9), "base": REGISTER}
_FORMAT = {"format": Choice(Format, 3)}
_MODE = {"mode": Choice(Mode, 2)}
WORDS = data.StructLayout(_PLACE)
"""A scratchpad address is the start of a line of a bank, plus as many bytes as the base register holds."""
ELEMENTS = data.StructLayout(_PLACE | _FORMAT)
OPERAND = data.StructLayout(_PLACE | _FORMAT | _MODE)
WORD_OPERAND = data.StructLayout(_PLACE | _MODE)
INDICES = data.StructLayout(_PLACE | {"enabled": FLAG})
BANK = data.StructLayout({"bank": _PLACE["bank"]})

WINDOW = data.StructLayout(
    {"last_tap": unsigned(8), "skip": unsigned(8), "gap": unsigned(8), "upsampling": unsigned(2)}
)
"""A convolution's window along one axis: its taps, stride and dilation, each less 1, and log2 of the upsampling."""
MULTIPLIER = data.StructLayout({"multiplier": unsigned(31), "double_rounding": FLAG})
"""Operand b of rescale and requantize."""
RESCALING = data.StructLayout({"shift": unsigned(6), "zero": signed(9), "left_shift": unsigned(5)})
"""Operand c of rescale, which first subtracts `zero` and shifts left."""
REQUANTIZATION = data.StructLayout({"shift": unsigned(6), "low": signed(9), "high": signed(9), "zero": unsigned(8)})
"""Operand c of requantize, which then clamps and adds `zero`."""

_LOOP = {"index": REGISTER, "tail": REGISTER, "total": VALUE, "step": VALUE, "target": TARGET}
_EXTENT = {"rows": COUNT, "columns": COUNT}
_TRANSFER = {"tile": ELEMENTS, "address": VALUE, "planes": COUNT, **_EXTENT, "indices": INDICES, "wait": FLAG}
_REDUCE = {"function": Choice(Reduction, 6), "to": WORDS, "a": ELEMENTS, **_EXTENT}
_MESSAGE = {"address": VALUE, "length": VALUE, "port": NUMBER}

_FIELDS: dict[Opcode, dict[str, Any]] = {
    Opcode.HALT: {},
    Opcode.ALU: {"function": Choice(Alu, 4), "to": REGISTER, "a": VALUE, "b": VALUE},
    Opcode.MAD: {"to": REGISTER, "a": VALUE, "b": VALUE, "c": VALUE},
    Opcode.BRANCH: {"function": Choice(Condition, 2), "a": VALUE, "b": VALUE, "target": TARGET},
    Opcode.CALL: {"link": REGISTER, "target": TARGET},
    Opcode.RETURN: {"a": VALUE},
    Opcode.LOOP: _LOOP,
    Opcode.NEXT: _LOOP,
    Opcode.SET: {"function": Choice(Sticky, 5), "a": VALUE},
    Opcode.PEEK: {"to": REGISTER, "word": WORDS},
    Opcode.FETCH: {"address": VALUE, "length": VALUE, "first": WORD_INDEX, "resume": WORD_INDEX},
    Opcode.LOAD: _TRANSFER | {"window": FLAG},
    Opcode.STORE: _TRANSFER,
    Opcode.MATMUL: {
        "to": WORDS,
        "a": ELEMENTS,
        "b": ELEMENTS,
        **_EXTENT,
        "depth": COUNT,
        "accumulate": COUNT,
        "a_transposed": FLAG,
        "b_transposed": FLAG,
        "infinities": FLAG,
    },
    Opcode.VECTOR: {
        "function": Choice(Lane, 6),
        "to": ELEMENTS,
        "a": OPERAND,
        "b": OPERAND,
        "c": WORD_OPERAND,
        **_EXTENT,
    },
    Opcode.REDUCE_ROWS: _REDUCE,
    Opcode.REDUCE_COLUMNS: _REDUCE,
    Opcode.TRANSPOSE: {"to": ELEMENTS, "a": ELEMENTS, **_EXTENT},
    Opcode.SEND: _MESSAGE,
    Opcode.RECV: _MESSAGE,
    Opcode.SYNC: {"sends": NUMBER, "receives": NUMBER},
    Opcode.CONV: {
        "function": Choice(Filter, 2),
        "to": ELEMENTS,
        "a": ELEMENTS,
        "b": WORDS,
        "sums": BANK,
        "rest": BANK,
        **_EXTENT,
        "depth": COUNT,
        "continues": FLAG,
        "partial": FLAG,
    },
    Opcode.LOOKUP: {"to": ELEMENTS, "a": ELEMENTS, "b": WORDS, **_EXTENT, "per_lane": FLAG},
}
LAYOUTS = {opcode: data.StructLayout({"opcode": Choice(Opcode, OPCODE_BITS)} | f) for opcode, f in _FIELDS.items()}

Instruction: TypeAlias = SimpleNamespace
"""A decoded word: an attribute for each field of its layout, nested as the layout is."""


def encode(opcode: Opcode, **fields: Any) -> int:
    """Encodes an instruction. Nested fields are given as dicts, and missing fields are zero."""
    return _pack(LAYOUTS[opcode], {"opcode": opcode, **fields}, opcode.name.lower())


@cache
def decode(word: int) -> Instruction | None:
    """Decodes a word, or returns None if it is not an instruction."""
    try:
        return unpack(LAYOUTS[Opcode(word % 2**OPCODE_BITS)], word)  # type: ignore[no-any-return]
    except ValueError:
        return None


def limits(shape: Any) -> range:
    """Returns the range of numbers that a plain field can hold."""
    shape = Shape.cast(shape)
    return range(-(2 ** (shape.width - 1)), 2 ** (shape.width - 1)) if shape.signed else range(2**shape.width)


def _pack(shape: Any, value: Any, path: str) -> int:
    if isinstance(value, Mapping):
        return sum(
            _pack(shape[name].shape, item, f"{path}.{name}") << shape[name].offset for name, item in value.items()
        )
    allowed = limits(shape)
    if not allowed.start <= value < allowed.stop:
        raise AssemblyError(f"{path} must be from {allowed.start} to {allowed.stop - 1}, not {value}")
    return int(value) % len(allowed)


def pack_words(layout: Any, **fields: Any) -> Any:
    """Packs numbers, or arrays of them, into the 32-bit words of a layout. Each keeps the bits that its field has."""
    return sum((value & (1 << layout[name].width) - 1) << layout[name].offset for name, value in fields.items())


def unpack(shape: Any, bits: Any) -> Any:
    """Splits a word, or an array of them, into the fields of a layout."""
    allowed = limits(shape) if isinstance(shape, Choice | Shape) else None
    if allowed is None:
        return SimpleNamespace(**{name: unpack(field.shape, bits >> field.offset) for name, field in shape})
    number = (bits - allowed.start) % len(allowed) + allowed.start
    return shape.choices(number) if isinstance(shape, Choice) else number


@lru_cache(maxsize=1024)
def unpack_window(word: int) -> Any:
    """Returns the fields of a convolution's window along one axis. A network has few, and uses each often."""
    return unpack(WINDOW, word)


def signed32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
