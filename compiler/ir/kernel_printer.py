"""The textual form of kernels and of a program's steps.

    row (p0: float32, p1: float32) over row < 8, column < 64
      %0: float32 = load p1[column + row*64]
      %1: float32 = reduce add %0
      store p0[row] = %1

It shows every field, so a kernel's text also identifies it in the autotuning cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from tandem.compiler.ir.kernel import (
    Access,
    AffineIndex,
    Apply,
    Axis,
    Convert,
    Kernel,
    Literal,
    Load,
    MatmulKernel,
    Reduction,
    Value,
)
from tandem.compiler.ir.printer import format_record
from tandem.compiler.ir.steps import BufferSlice, ControlFlow, KernelCall, MemorySpace, Step
from tandem.compiler.ir.symbolic import Expr


def format_kernel(kernel: Kernel) -> str:
    slots = ", ".join(f"p{slot}: {dtype}" for slot, dtype in enumerate(kernel.slots))
    lines = [f"{kernel.family} ({slots}) over {', '.join(map(_parameter, kernel.axes))}"]
    for field in fields(kernel)[len(fields(Kernel)) :]:
        if (value := getattr(kernel, field.name)) != field.default and field.name != "prologues":
            lines.append(f"{field.name}: {_parameter(value)}")
    if isinstance(kernel, MatmulKernel):
        for side, prologue in zip(("lhs", "rhs"), kernel.prologues, strict=True):
            if prologue:
                lines += [f"{side} prologue:", *(f"  {line}" for line in _definitions(prologue))]
    lines += _definitions(kernel.body)
    lines += [f"store {_parameter(access)} = %{value}" for value, access in kernel.stores]
    return "\n  ".join(lines)


def format_steps(steps: Sequence[Step]) -> str:
    """The steps, after each kernel that they call. Kernels are numbered in the order of their first calls."""
    kernels: dict[Kernel, int] = {}

    def lines(steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, KernelCall):
                name = f"k{kernels.setdefault(step.kernel, len(kernels))}"
                layers = f"  # {', '.join(step.layers)!r}" if step.layers else ""
                yield " | ".join(f"{name}({', '.join(map(format_place, x.places))})" for x in step.calls) + layers
                continue
            own = (field.name for field in fields(step) if field.name not in ("places", "bodies", "ports", "cascade"))
            arguments = [*map(format_place, step.places), *(f"{name}={getattr(step, name)!r}" for name in own)]
            yield f"{type(step).__name__}({', '.join(arguments)})"
            if isinstance(step, ControlFlow):
                for body in step.bodies:
                    yield from ("{", *(f"  {line}" for line in lines(body)), "}")

    program = list(lines(steps))
    return "\n".join([*(f"k{number} = {format_kernel(kernel)}" for kernel, number in kernels.items()), *program])


def format_place(place: BufferSlice) -> str:
    if place.space in (MemorySpace.INPUT, MemorySpace.OUTPUT):
        return f"{place.space.name.lower()}{place.index}"
    return f"{place.space.name.lower()}[{place.offset}:{place.offset + place.nbytes}]"


def _definitions(values: Sequence[Value]) -> list[str]:
    return [f"%{i}: {value.dtype} = {_value(value)}" for i, value in enumerate(values)]


def _value(value: Value) -> str:
    match value:
        case Literal():
            return str(value.value)
        case AffineIndex(_, index):
            return f"index {index}"
        case Load(_, access):
            return f"load {_parameter(access)}"
        case Convert(_, operand):
            return f"convert %{operand}"
        case Apply(_, fn, operands):
            return " ".join([fn.name.lower(), *(f"%{operand}" for operand in operands)])
        case Reduction(_, fn, operand):
            return f"reduce {fn.name.lower()} %{operand}"
    return format_record(value, _parameter, dtype=value.dtype)


def _parameter(value: Any) -> str:
    match value:
        case Axis():
            return f"{value.name} < {value.extent}"
        case Access(slot, offset, indirect, bounds):
            term = f" + (%{indirect.index} < {indirect.limit})*({indirect.stride})" if indirect else ""
            return f"p{slot}[{offset}{term}]" + "".join(f" if 0 <= {x} < {limit}" for x, limit in bounds)
        case Enum():
            return value.name.lower()
        case tuple():
            return f"({', '.join(map(_parameter, value))})"
    return format_record(value, _parameter) if is_dataclass(value) and not isinstance(value, Expr) else str(value)
