"""Element types. They are NumPy's own, with bfloat16 and the 8-bit floats from ml_dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tandem.errors import ProgramError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)

FLOAT8 = (float8_e4m3fn, float8_e5m2)
FLOATS = (float16, bfloat16, float32, float64, *FLOAT8)
INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
ALL = (bool_, *INTEGERS, *FLOATS)

_SHORT_NAMES = {"fp8": float8_e4m3fn, "fp16": float16, "bf16": bfloat16, "fp32": float32, "fp64": float64}


def as_dtype(spec: Any) -> DType:
    """Takes what NumPy takes, and the names fp8, fp16, bf16, fp32 and fp64."""
    try:
        dtype = _SHORT_NAMES.get(spec) or np.dtype(spec)
    except TypeError:
        raise ProgramError(f"{spec!r} is not an element type") from None
    if not dtype.isnative:
        dtype = dtype.newbyteorder()
    if dtype not in ALL:
        raise ProgramError(f"element type {dtype} is not supported; use one of {', '.join(map(str, ALL))}")
    return ALL[ALL.index(dtype)]


def arithmetic_type(dtype: DType) -> DType:
    """Types under 32 bits are for storage: arithmetic widens them, and rounds or wraps its result."""
    if dtype.itemsize >= 4 or dtype == bool_:
        return dtype
    return float32 if dtype in FLOATS else int32


def largest(dtype: DType) -> float:
    """The largest finite value of a float type."""
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def promote(a: DType, b: DType) -> DType:
    """NumPy's rule within floats and within integers; between the two, the float type stands."""
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if a != b and (a in FLOAT8 or b in FLOAT8):
        return float16 if {a, b} == set(FLOAT8) else max(a, b, key=lambda dtype: dtype.itemsize)
    return float32 if {a, b} == {float16, bfloat16} else np.promote_types(a, b)


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    return narrow == bool_ or ((wide in FLOATS) == (narrow in FLOATS) and promote(wide, narrow) == wide)


def convert(array: Array, dtype: DType) -> Array:
    """A cast. A float becomes an integer by truncation, saturating at 32 or 64 bits, and NaN becomes 0.

    An 8-bit float saturates too.
    """
    with np.errstate(all="ignore"):
        if array.dtype in FLOATS and dtype in INTEGERS:
            limits = np.iinfo(arithmetic_type(dtype))
            exact = np.nan_to_num(array.astype(float64))
            inside = np.maximum(exact, limits.min).astype(limits.dtype)
            array = np.where(exact >= limits.max, limits.dtype.type(limits.max), inside)
        elif dtype in FLOAT8 and array.dtype != dtype:
            array = np.asarray(np.clip(array.astype(float32), -largest(dtype), largest(dtype)))
        elif dtype.itemsize == 2 and dtype in FLOATS:
            array = array.astype(float32, copy=False)
        return array.astype(dtype, copy=False)


def first_lost_in_float32(array: Array) -> Any | None:
    """The first float64 element that float32 would overflow, flush to zero or move by 1 or more, if there is one."""
    with np.errstate(all="ignore"):
        narrow = array.astype(float32)
        lost = array[(np.abs(narrow - array) >= 1) | ((np.abs(narrow) < np.finfo(float32).tiny) & (array != 0))]
    return lost[0] if lost.size else None


def first_misfit(array: Array, dtype: DType) -> Any | None:
    """The first element that an integer or boolean `dtype` cannot hold exactly, if there is one."""
    if dtype in FLOATS or array.dtype == dtype:
        return None
    with np.errstate(invalid="ignore"):
        lost = array[array.astype(dtype) != array]
    return lost[0] if lost.size else None
