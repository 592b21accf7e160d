"""PyTorch's types, sizes and tensors as Tandem's."""

from collections.abc import Container, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import torch

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, minimum, positive_part, product, total, vmin
from tandem.errors import ModelError, ProgramError

TYPES: dict[torch.dtype, DType] = {
    getattr(torch, dtype.name): dtype for dtype in dtypes.ALL if dtype not in dtypes.FLOAT8
}
"""The 8-bit floats are left out, since PyTorch's casts to them do not saturate as Tandem's do."""
TORCH_TYPES = {ours: theirs for theirs, ours in TYPES.items()}
NUMBER_TYPES: dict[type, DType] = {
    torch.SymInt: dtypes.int64,
    torch.SymFloat: dtypes.float64,
    torch.SymBool: dtypes.bool_,
    int: dtypes.int64,
    float: dtypes.float64,
    bool: dtypes.bool_,
}
"""These are the types of Python numbers that are not sizes. Each such number becomes a tensor with no axes."""
OPERATIONS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "neg",
    "pow",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "and_",
    "or_",
)
"""These are the functions of the module `operator` that graphs apply to numbers."""
_FINAL = ("FloorToInt", "floor", "TruncToInt", "CeilToInt", "ceiling", "Identity")
"""The functions of SymPy's sizes whose result the rounding of one float division cannot change."""
Symbols = Mapping[Any, Size]
"""The size that each of SymPy's symbols stands for."""


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in TYPES:
        raise ModelError(f"Tandem has no element type like {dtype}")
    return TYPES[dtype]


def to_array(tensor: torch.Tensor) -> Array:
    """Converts a tensor to an array, which shares its memory if that is dense and on the host."""
    dtype, dense = element_type(tensor.dtype), tensor.detach().contiguous()
    return (dense.view(torch.int16) if dtype == dtypes.bfloat16 else dense).numpy(force=True).view(dtype)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def examples(sizes: Iterable[Any]) -> list[Any]:
    """The values that sizes had while they were traced. One that depends on data has None."""
    return [x.node.hint if isinstance(x, torch.SymInt) else x for x in sizes]


def order_of(strides: Sequence[Any]) -> list[int]:
    """The axes from the outermost in."""
    axes = range(len(strides))
    return sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else list(axes)


def memory_order(tensor: torch.Tensor) -> list[int]:
    return order_of(examples(tensor.stride()))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements lie with no gap or overlap, in some order of its axes."""
    shape, strides, span = examples(tensor.shape), examples(tensor.stride()), 1
    if None in (*shape, *strides):
        return False
    for axis in reversed(order_of(strides)):
        if shape[axis] != 1 and strides[axis] != span:
            return False
        span *= shape[axis]
    return True


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Whether a tensor is row-major at the sizes being traced.

    Unlike `Tensor.is_contiguous`, it adds no guard on them.
    """
    shape = examples(tensor.shape)
    order = [axis for axis in memory_order(tensor) if shape[axis] != 1]
    return is_dense(tensor) and order == sorted(order)


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def expression(size: Any) -> Any:
    """SymPy's form of a symbolic number. Any other number is returned as it is."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def is_known(size: Any, symbols: Container[Any]) -> bool:
    return all(symbol in symbols for symbol in getattr(expression(size), "free_symbols", ()))


def as_size(size: Any, symbols: Symbols) -> Size:
    if isinstance(form := expression(size), int):
        return form
    if all(isinstance(symbols[symbol], int) for symbol in form.free_symbols):
        return int(form.subs({symbol: symbols[symbol] for symbol in form.free_symbols}))
    above, below = _ratio(form, symbols)
    return above // below


def _ratio(form: Any, symbols: Symbols) -> tuple[Size, Size]:
    """A numerator and a denominator, since sizes pass through floats when they are scaled."""
    if form.is_Symbol:
        return symbols[form], 1
    if form.is_Number and (ratio := Fraction(str(form) if form.is_Rational else float(form))).denominator <= 1 << 20:
        return ratio.as_integer_ratio()
    if form.is_Number:  # The rounding of a product with this float could change its floor.
        raise ProgramError(
            f"a dynamic size cannot be scaled by {float(form)} exactly; give the size, or fix its dimension"
        )
    parts = [_ratio(part, symbols) for part in form.args]
    wholes = [above for above, below in parts if below == 1]
    name = type(form).__name__
    if name not in _FINAL and not all(isinstance(below, int) and below.bit_count() == 1 for _, below in parts):
        name = ""  # A quotient such as n / 49 is rounded, so its product with 49 may fall short of n.
    match name, parts:
        case "Add", _ if len(wholes) == len(parts):
            return total(wholes), 1
        case "Add", _:
            return reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), parts)
        case "Mul", _:
            return product(x for x, _ in parts), product(x for _, x in parts)
        case "Pow" | "PowByNatural", [(above, below), (int(power), 1)] if 0 <= power <= 16:
            return product([above] * power), product([below] * power)
        case "IntTrueDiv" | "FloatTrueDiv", [(a, b), (c, d)]:
            return a * d, b * c
        case "FloorDiv" | "CleanDiv", [(a, 1), (b, 1)]:
            return a // b, 1
        case "Mod" | "PythonMod", [(a, 1), (b, 1)]:
            return a % b, 1
        case "Max" | "Min", _ if len(wholes) == len(parts):
            return (maximum if name == "Max" else minimum)(*wholes), 1
        case "ToFloat" | "Identity", [part]:
            return part
        case "FloorToInt" | "floor", [(above, below)]:
            return above // below, 1
        case "TruncToInt", [(above, below)] if vmin(below) >= 0:
            return positive_part(above) // below - positive_part(-above) // below, 1
        case "CeilToInt" | "ceiling", [(above, below)]:
            return ceil_div(above, below), 1
    raise ProgramError(f"the size {form} cannot be worked out for a range of shapes; fix its dimensions")
