"""Block masks: finds from positions alone the blocks of attention's weights that are fully masked, or not at all."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import AffineIndex, Apply, Axis, Convert, Kernel, Literal, operands
from tandem.compiler.ir.symbolic import Size, coefficient, maximum, minimum, substitute, symbols, vmax, vmin

Interval: TypeAlias = tuple[Size, Size]
"""The least and the greatest value of an integer over a block."""


@dataclass(frozen=True)
class BlockMask:
    """A condition on positions. Wherever its value is not `passes`, the weight is masked."""

    value: int
    passes: bool
    margin: Interval
    """The range over a block of a number that is at least 0 exactly where the condition is `passes`."""


def block_masks(kernel: Kernel, block: Mapping[Axis, Interval], masked: float) -> list[BlockMask]:
    """Returns the outermost block masks of a kernel whose result is a weight. A masked weight equals `masked`."""
    spans, found, covered = _spans(kernel, block), [], set[int]()
    for i in reversed(spans):
        if kernel.body[i].dtype == dtypes.bool_ and i not in covered and kernel.columns in kernel.varies[i]:
            for passes in (True, False):
                if _result_given(kernel, i, not passes) == masked:
                    found.append(BlockMask(i, passes, spans[i] if passes else _inverted(spans[i])))
                    covered.update(kernel.needed([i]))
                    break
    return found


def _spans(kernel: Kernel, block: Mapping[Axis, Interval]) -> dict[int, Interval]:
    """Returns the range of each integer that cannot wrap. A condition is a number that is at least 0 if true."""
    spans: dict[int, Interval] = {}
    for i, value in enumerate(kernel.body):
        span: Interval | None = None
        given = [spans[x] for x in operands(value) if x in spans]
        kinds = {kernel.body[x].dtype == dtypes.bool_ for x in operands(value)}
        match value if value.dtype not in dtypes.FLOATS and len(given) == len(operands(value)) else None:
            case Literal() as literal:
                span = (number := int(literal.value) - (value.dtype == dtypes.bool_), number)
            case AffineIndex(_, form):
                span = _of_form(form, block)
            case Convert() if value.dtype != dtypes.bool_ and kinds == {False}:
                span = given[0]
            case Apply(_, fn) if len(kinds) == 1:
                span = (_of_logic if kinds == {True} else _of_arithmetic)(fn, *given)
        limits = np.iinfo(value.dtype if value.dtype in dtypes.INTEGERS else np.int32)
        if span and max(limits.min, -(2**30)) <= vmin(span[0]) and vmax(span[1]) <= min(limits.max, 2**30):
            spans[i] = span
    return spans


def _of_form(form: Size, block: Mapping[Axis, Interval]) -> Interval | None:
    slopes = {axis: coefficient(form, axis) for axis in block if axis in symbols(form)}
    if any(vmin(slope) < 0 < vmax(slope) for slope in slopes.values()):
        return None
    low, high = (
        substitute(form, {axis: block[axis][end ^ (vmin(slope) < 0)] for axis, slope in slopes.items()})
        for end in (0, 1)
    )
    return low, high


def _of_arithmetic(fn: Fn, a: Interval, b: Interval = (0, 0), *_: Interval) -> Interval | None:
    gap = a[0] - b[1], a[1] - b[0]
    match fn:
        case Fn.ADD:
            return a[0] + b[0], a[1] + b[1]
        case Fn.SUB:
            return gap
        case Fn.NEG:
            return -a[1], -a[0]
        case Fn.ABS:
            return maximum(a[0], -a[1], 0), maximum(-a[0], a[1])
        case Fn.MAX | Fn.MIN:
            extreme = maximum if fn is Fn.MAX else minimum
            return extreme(a[0], b[0]), extreme(a[1], b[1])
        case Fn.MUL if vmin(a[0]) >= 0 and vmin(b[0]) >= 0:
            return a[0] * b[0], a[1] * b[1]
        case Fn.FLOOR_DIV if b[0] == b[1] and vmin(b[0]) > 0:
            return a[0] // b[0], a[1] // b[0]
        case Fn.LT:
            return _inverted(gap)
        case Fn.LE:
            return -gap[1], -gap[0]
        case Fn.EQ:
            return minimum(gap[0], -gap[1]), minimum(gap[1], -gap[0])
    return None


def _of_logic(fn: Fn, a: Interval, b: Interval = (0, 0), *_: Interval) -> Interval | None:
    if fn is Fn.XOR and b == (0, 0):
        return _inverted(a)
    return _of_arithmetic(Fn.MIN if fn is Fn.AND else Fn.MAX, a, b) if fn in (Fn.AND, Fn.OR) else None


def _inverted(span: Interval) -> Interval:
    return -1 - span[1], -1 - span[0]


def _result_given(kernel: Kernel, condition: int, state: bool) -> float | None:
    """Returns the weight, if the condition settles it. Whatever else goes into it is taken to be finite."""
    known: list[float | None] = []
    for i, value in enumerate(kernel.body):
        given, result = [known[x] for x in operands(value)], None
        match value:
            case _ if i == condition:
                result = float(state)
            case Literal():
                result = float(value.value)
            case Convert() if given[0] == 0 or (given[0] == -np.inf and value.dtype in dtypes.FLOATS):
                result = given[0]
            case Apply(_, fn):
                result = _settled(fn, given, logical=value.dtype == dtypes.bool_)
        known.append(result)
    return known[-1]


def _settled(fn: Fn, given: list[float | None], *, logical: bool) -> float | None:
    match fn, given:
        case Fn.SELECT, [float(condition), then, otherwise]:
            return then if condition else otherwise
        case Fn.SELECT, [_, then, otherwise] if then == otherwise:
            return then
        case (Fn.AND | Fn.MUL | Fn.SCALE, [0, _] | [_, 0]) | (Fn.NEG | Fn.DIV, [0, *_]) | (Fn.ADD | Fn.SUB, [0, 0]):
            return 0.0
        case Fn.OR, [1, _] | [_, 1] if logical:
            return 1.0
        case Fn.XOR, [float(a), float(b)] if logical:
            return float(a != b)
        case Fn.EXP | Fn.EXP2, [x] if x == -np.inf:
            return 0.0
        case Fn.ADD | Fn.SUB, [a, b] if a == -np.inf or (fn is Fn.ADD and b == -np.inf):
            return -np.inf
        case Fn.MUL | Fn.DIV, [a, float(b)] if a == -np.inf and b > 0:
            return -np.inf
    return None
