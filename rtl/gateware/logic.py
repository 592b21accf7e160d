"""Helpers for combinational logic."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

from amaranth import hdl
from amaranth.hdl import Cat, Const, Module, Mux, Shape, Signal
from amaranth.lib import data

Value: TypeAlias = Any
"""An Amaranth value, or a view of one."""
_HELPERS = ("logic.py", "pipeline.py")
BLOCK_RAM = {"ram_style": "block", "no_rw_check": 1}
"""These attributes suit a memory in which no read wants the bytes that are being written."""


def callers_line() -> int:
    """Returns the `src_loc_at` that gives a signal the line of the block that called these helpers."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)))
    return next(depth for depth, (frame, _) in frames if not frame.f_code.co_filename.endswith(_HELPERS))


def wire(m: Module, value: Value) -> Value:
    """Names a value with a signal. Amaranth builds an expression anew for each use, so a shared one needs this."""
    signal = Signal.like(value, src_loc_at=1)
    m.d.comb += signal.eq(value)
    return signal


def fit(value: Value, width: int) -> Value:
    """Truncates or extends a value to a width."""
    value = hdl.Value.cast(value)
    if width <= len(value):
        return value[:width]
    return (value | Const(0, Shape(width, value.shape().signed))).as_unsigned()


def record(m: Module, layout: data.StructLayout, **fields: Value) -> Value:
    """Builds a struct from its fields. Missing fields are zero."""
    assert fields.keys() <= layout.members.keys(), fields.keys() - layout.members.keys()
    signal = Signal(layout, src_loc_at=1)
    m.d.comb += signal.eq(Cat(fit(fields.get(name, 0), Shape.cast(field.shape).width) for name, field in layout))
    return signal


def choose(m: Module, selector: Value, cases: Mapping[Any, Value], default: Value = 0) -> Value:
    """Builds a multiplexer. A key is a number, a bit pattern or a tuple of them."""
    result = Signal(reduce(lambda a, b: Mux(0, a, b), cases.values(), hdl.Value.cast(default)).shape(), src_loc_at=1)
    with m.Switch(selector):
        for key, value in cases.items():
            with m.Case(*(x if isinstance(x, str) else int(x) for x in (key if isinstance(key, tuple) else [key]))):
                m.d.comb += result.eq(value)
        with m.Default():
            m.d.comb += result.eq(default)
    return result


def pick(m: Module, index: Value, values: Sequence[Value]) -> Value:
    return choose(m, index, dict(enumerate(values[:-1])), values[-1])


def among(value: Value, *numbers: int) -> Value:
    return value.matches(*map(int, numbers))


def at_most(a: Value, b: Value) -> Value:
    """Compares unsigned values or numbers. Where widths settle it, the result is a constant, as lint wants."""
    is_settled = (isinstance(a, int) and a == 0) or (isinstance(b, int) and b >= 2 ** len(a) - 1)
    return Const(1) if is_settled else a <= b


def least(m: Module, a: Value, b: Value) -> Value:
    return wire(m, Mux(a < b, a, b))


def greatest(m: Module, a: Value, b: Value) -> Value:
    return wire(m, Mux(a < b, b, a))


def pairs(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> list[Value]:
    """Builds one level of a binary tree, by combining neighbours."""
    return [combine(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]


def split(value: Value, width: int) -> list[Value]:
    return [value[i : i + width] for i in range(0, len(value), width)]


def rotated(m: Module, value: Value, distance: Value, unit: int) -> Value:
    """Builds a barrel rotator: right by `distance` units of `unit` bits. The number of units is a power of two."""
    for i in range(log2(len(value) // unit)):
        value = wire(m, Mux(distance[i], value.rotate_right(unit << i), value))
    return value


def log2(power: int) -> int:
    return power.bit_length() - 1
