"""Helpers for pipelines that never stall. Single bits are control and are reset; wider values are not."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from amaranth import hdl
from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data
from amaranth.lib.memory import Memory

from tandem.rtl.gateware.logic import Value, callers_line, pairs

_RING_CYCLES, _RING_BITS = 5, 256
"""A delay of at least this many cycles and bits uses a ring buffer in a small memory, instead of flip-flops."""


def delay(m: Module, value: Any, cycles: int = 1, *, enable: Value = 1, name: str | None = None) -> Any:
    """Delays a value, or a list or named tuple of them, by a number of enabled cycles.

    Without a name, the registers take that of the signal that feeds them.
    """
    if not cycles:
        return value
    if isinstance(value, list | tuple):
        labels = getattr(value, "_fields", range(len(value)))
        names = (name and f"{name}_{label}" for label in labels)
        parts = (delay(m, x, cycles, enable=enable, name=y) for x, y in zip(value, names, strict=True))
        return getattr(value, "_make", list)(parts)
    bits = hdl.Value.cast(value)
    if isinstance(bits, hdl.Const):
        return value
    name, line_of_caller = name or f"{getattr(bits, 'name', '$')}_delayed", callers_line()
    if len(bits) == 1:
        line = Signal(cycles, name=name, src_loc_at=line_of_caller)
        _update(m, line, Cat(bits, line), enable)
        return line[-1]
    if cycles >= _RING_CYCLES and cycles * len(bits) >= _RING_BITS:
        bits, cycles = _ring(m, bits, cycles - 1, enable, name), 1
    for _ in range(cycles):
        register = Signal(bits.shape(), name=name, reset_less=True, src_loc_at=line_of_caller)
        _update(m, register, bits, enable)
        bits = register
    return data.View(value.shape(), bits) if isinstance(value, data.View) else bits


def _update(m: Module, register: Value, value: Value, enable: Value) -> None:
    m.d.sync += register.eq(value if isinstance(enable, int) else Mux(enable, value, register))


def _ring(m: Module, value: Value, cycles: int, enable: Value, name: str) -> Value:
    names = (f"{name}_ring_{i}" for i in itertools.count())
    memory = Memory(shape=value.shape(), depth=cycles, init=[])
    m.submodules[next(x for x in names if not hasattr(m.submodules, x))] = memory
    slot, write, read = Signal(range(cycles), name=f"{name}_slot"), memory.write_port(), memory.read_port(domain="comb")
    _update(m, slot, Mux(slot == cycles - 1, 0, slot + 1), enable)
    m.d.comb += [write.addr.eq(slot), write.data.eq(value), write.en.eq(enable), read.addr.eq(slot)]
    return read.data


class Pipeline:
    """Named values, each of which is delayed from the stage that made it to the stage that reads it.

    p = Pipeline(m, c=c)
    p.step(product=a * b)
    p.step(total=p.product + p.c)
    """

    def __init__(self, m: Module, **inputs: Any) -> None:
        self._m, self.depth = m, 0
        self._values: dict[str, tuple[Any, int]] = {}
        self.put(**inputs)

    def __getattr__(self, name: str) -> Any:
        value, depth = self._values[name]
        self.put(**{name: delay(self._m, value, self.depth - depth, name=f"{name}_s{self.depth}")})
        return self._values[name][0]

    def put(self, **values: Any) -> None:
        """Names values that belong to the current stage."""
        self._values |= {name: (value, self.depth) for name, value in values.items()}

    def step(self, **values: Any) -> None:
        """Ends the stage that computed these values."""
        self.put(**values)
        self.depth += 1

    def after(self, cycles: int, **values: Any) -> None:
        """Goes on to the stage at which a nested pipeline delivers these values."""
        assert cycles >= 0
        self.depth += cycles
        self.put(**values)

    def tree(self, name: str, combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> None:
        """Combines neighbours until one value is left, two levels a stage."""
        while len(values) > 1:
            values = pairs(combine, values)
            self.step(**{name: pairs(combine, values) if len(values) > 1 else values})
            values = getattr(self, name)
        self.put(**{name: values[0]})


def tree_cycles(leaves: int) -> int:
    return leaves.bit_length() // 2


def count(
    m: Module,
    name: str,
    bits: int,
    *,
    when: Value,
    restarts: Value,
    first: Value = 0,
    by: Value = 1,
    skip: Value | None = None,
) -> Value:
    """Adds a counter that advances by `by`, or by one more than `skip`. `restarts` comes first, and sets it."""
    counter = Signal(bits, name=name, reset_less=True)
    with m.If(restarts):
        m.d.sync += counter.eq(first)
    with m.Elif(when):
        # The low bits carry in the 1, which would otherwise take an adder of its own.
        m.d.sync += counter.eq(counter + by if skip is None else (Cat(1, counter) + Cat(1, skip))[1:])
    return counter
