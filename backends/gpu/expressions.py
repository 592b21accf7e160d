"""C for single values: types, literals, sizes, conversions and the elementwise functions."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.symbolic import Atom, PositivePart, Quotient, Size, Symbol, show_with, vmin

TYPE_NAMES = {
    dtypes.bool_: "u8",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.float16: "fp16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "float",
    dtypes.float64: "double",
    **{dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in dtypes.INTEGERS},
}
_NARROW_FLOATS = (dtypes.float16, dtypes.bfloat16, *dtypes.FLOAT8)

_ANY_TYPE = {
    Fn.MAX: "max_{T}({0}, {1})",
    Fn.MIN: "min_{T}({0}, {1})",
    Fn.LT: "{0} < {1}",
    Fn.LE: "{0} <= {1}",
    Fn.EQ: "{0} == {1}",
    Fn.AND: "{0} & {1}",
    Fn.OR: "{0} | {1}",
    Fn.XOR: "{0} ^ {1}",
    Fn.SELECT: "{0} ? {1} : {2}",
}
_REAL = _ANY_TYPE | {
    Fn.NEG: "-{0}",
    Fn.ABS: "fabs({0})",
    Fn.ADD: "{0} + {1}",
    Fn.SUB: "{0} - {1}",
    Fn.MUL: "{0} * {1}",
    Fn.SCALE: "{0} == 0 ? {0} : {0} * {1}",
    Fn.DIV: "div_{T}({0}, {1})",
    Fn.FMOD: "fmod({0}, {1})",
    Fn.POW: "pow_{T}({0}, {1})",
    Fn.COPYSIGN: "copysign({0}, {1})",
    Fn.FMA: "fma({0}, {1}, {2})",
    Fn.ROUND: "rint({0})",
    **{fn: fn.name.lower() + "({0})" for fn in (Fn.FLOOR, Fn.LOG, Fn.SQRT, Fn.RSQRT, Fn.SIN, Fn.COS, Fn.ATAN)},
    **{fn: fn.name.lower() + "_{T}({0})" for fn in (Fn.EXP, Fn.EXP2, Fn.LOG2, Fn.LOG10, Fn.TANH, Fn.ERF, Fn.ERFC)},
}
_WHOLE = _ANY_TYPE | {
    **{fn: fn.name.lower() + "_{T}({0})" for fn in (Fn.NEG, Fn.ABS)},
    **{fn: fn.name.lower() + "_{T}({0}, {1})" for fn in (Fn.ADD, Fn.SUB, Fn.MUL, Fn.FLOOR_DIV, Fn.SHL)},
    Fn.SHR: "{0} >> {1}",
    Fn.RESCALE: "rescale({0}, {1}, {2}, 0)",
    Fn.RESCALE_DOUBLE: "rescale({0}, {1}, {2}, 1)",
}


def applied(fn: Fn, dtype: DType, operands: list[str]) -> str:
    """Returns C for an elementwise function, whose last operand has the type `dtype`."""
    return (_REAL if dtype in dtypes.FLOATS else _WHOLE)[fn].format(*operands, T=TYPE_NAMES[dtype])


def converted(text: str, source: DType, target: DType) -> str:
    if source in _NARROW_FLOATS:
        text, source = f"from_{TYPE_NAMES[source]}({text})", dtypes.float32
    if source == target:
        return text
    if target == dtypes.bool_:
        return f"{text} != 0"
    if target in _NARROW_FLOATS:
        is_small = source in dtypes.INTEGERS and source.itemsize <= 2
        return f"to_{TYPE_NAMES[target]}({converted(text, source, dtypes.float32) if is_small else text})"
    if source in dtypes.INTEGERS and source.itemsize <= 2 and target == dtypes.float32:
        return f"from_small_integer({text})"
    if source in dtypes.FLOATS and target in dtypes.INTEGERS:
        text = f"saturate_{TYPE_NAMES[dtypes.arithmetic_type(target)]}({text})"
    return f"({TYPE_NAMES[target]}){text}"


def literal(value: Array) -> str:
    bits, name = int(value.view(f"u{value.itemsize}")), TYPE_NAMES[value.dtype]
    suffix = "UL" if value.itemsize == 8 else "U"
    if value.dtype not in (dtypes.float32, dtypes.float64):
        plain = value.dtype in dtypes.INTEGERS and abs(int(value)) < 2**31
        return f"({name}){int(value) if plain else hex(bits) + suffix}"
    if not np.isfinite(value):
        return f"bits_to_{name}({bits:#x}{suffix})"
    text = str(value[()]) + ("f" if value.dtype == dtypes.float32 else "")
    return f"({text})" if text.startswith("-") else text


def sized(size: Size, names: Mapping[Symbol, str], index: str) -> str:
    """Returns C for a size, in the integer type `index`, in a form that is safe as an operand."""

    def spell(atom: Atom) -> str:
        match atom:
            case Quotient(numerator, denominator):
                a, b = sized(numerator, names, index), sized(denominator, names, index)
                unsigned = vmin(numerator) >= 0 and vmin(denominator) >= 0
                return f"{'div' if unsigned else 'floor_div'}_{index}({a}, {b})"
            case PositivePart(value):
                return f"max_{index}({sized(value, names, index)}, 0)"
        assert isinstance(atom, Symbol)
        return names[atom]

    text = show_with(size, spell)
    return text if isinstance(size, Atom) or text.isdigit() else f"({text})"


def label(layers: Sequence[str]) -> str:
    """Part of an identifier, from the last layer that a kernel computes."""
    return re.sub(r"[^A-Za-z0-9]+", "_", f"_{layers[-1][-48:]}").rstrip("_") if layers else ""
