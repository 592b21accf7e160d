"""The tensor core instructions of each architecture. To use another, add a row."""

from tandem.compiler.ir.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int8,
    int32,
    uint8,
)
from tandem.compiler.tile.ir import MatrixInstruction

_FROM_AMPERE, _FROM_ADA, _HOPPER = range(80, 1000), range(89, 1000), range(90, 91)

INSTRUCTIONS = (
    MatrixInstruction("mma", bfloat16, float32, m=16, n=8, k=16, architectures=_FROM_AMPERE),
    MatrixInstruction("mma", float16, float32, m=16, n=8, k=16, architectures=_FROM_AMPERE),
    MatrixInstruction("mma", int8, int32, m=16, n=8, k=32, architectures=_FROM_AMPERE),
    MatrixInstruction("mma", float8_e4m3fn, float32, m=16, n=8, k=32, architectures=_FROM_ADA),
    MatrixInstruction("mma", float8_e5m2, float32, m=16, n=8, k=32, architectures=_FROM_ADA),
    MatrixInstruction("wgmma", float32, float32, m=64, n=8, k=8, architectures=_HOPPER),
    MatrixInstruction("wgmma", bfloat16, float32, m=64, n=8, k=16, architectures=_HOPPER),
    MatrixInstruction("wgmma", float16, float32, m=64, n=8, k=16, architectures=_HOPPER),
    MatrixInstruction("wgmma", int8, int32, m=64, n=8, k=32, architectures=_HOPPER),
    MatrixInstruction("wgmma", float8_e4m3fn, float32, m=64, n=8, k=32, architectures=_HOPPER),
    MatrixInstruction("wgmma", float8_e5m2, float32, m=64, n=8, k=32, architectures=_HOPPER),
)
"""Operands of float32 are rounded to tf32."""

OPERAND_NAMES = {
    float32: "tf32",
    bfloat16: "bf16",
    float16: "f16",
    float8_e4m3fn: "e4m3",
    float8_e5m2: "e5m2",
    int8: "s8",
    uint8: "u8",
}
ACCUMULATOR_NAMES = {float32: "f32", int32: "s32"}


def instructions(kind: str, architecture: int, *, tf32: bool) -> dict[DType, MatrixInstruction]:
    """Returns an architecture's instructions of one kind, by the type of their operands."""
    rows = (x for x in INSTRUCTIONS if x.kind == kind and architecture in x.architectures)
    return {x.operands: x for x in rows if tf32 or x.operands != float32}
