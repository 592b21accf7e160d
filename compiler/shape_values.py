"""Works out small integer tensors that depend only on sizes, such as the shape that a model computes for a reshape."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tandem.compiler.control import Custom, Result
from tandem.compiler.dtypes import FLOATS, INTEGERS, Array, bool_, int32
from tandem.compiler.elementwise import Fn
from tandem.compiler.graph import Node, topological
from tandem.compiler.primitives import Cast, Concat, Elementwise, Gather, Input, Iota, Reduce, Update, View
from tandem.compiler.symbolic import Expr, Size, floor_div, maximum, minimum, total
from tandem.errors import ProgramError

ARITHMETIC: dict[Fn, Callable[..., Size]] = {
    Fn.NEG: operator.neg,
    Fn.ABS: lambda a: maximum(a, -a),
    Fn.ADD: operator.add,
    Fn.SUB: operator.sub,
    Fn.MUL: operator.mul,
    Fn.FLOOR_DIV: floor_div,
    Fn.MAX: maximum,
    Fn.MIN: minimum,
}
"""The functions that give a size from sizes."""
_ON_SIZES: dict[Fn, Callable[..., Any]] = {
    **ARITHMETIC,
    Fn.LT: operator.lt,
    Fn.LE: operator.le,
    Fn.EQ: lambda a, b: not (a - b),
    Fn.SELECT: lambda condition, a, b: a if condition else b,
}


class ShapeValues:
    """Interprets a graph over arrays whose elements may be symbolic, and remembers each node it has met."""

    def __init__(self) -> None:
        self._values: dict[Node, Any] = {}

    def __call__(self, root: Node) -> Array:
        for node in topological([root], self._values):
            if isinstance(node.op, Custom):
                self._values[node] = [self._values[source] for source in node.inputs]
                continue
            value = np.asarray(_compute(node, [self._values[source] for source in node.inputs]))
            symbolic = value.dtype == object and any(isinstance(item, Expr) for item in value.flat)
            self._values[node] = value if symbolic else value.astype(node.dtype, copy=False)
        return np.asarray(self._values[root])


def _compute(node: Node, inputs: list[Array]) -> Any:
    symbolic = [isinstance(value, np.ndarray) and value.dtype == object for value in inputs]
    match node.op:
        case Input(name):
            raise ProgramError(f"it needs a constant or a size, but its value depends on the data in input {name!r}")
        case Result():
            return node.op.compute(inputs, int)
        case Iota(start, step, length):
            return np.array([start + step * i for i in range(int(length))], object)
        case op if not any(symbolic):
            with np.errstate(all="ignore"):
                return op.compute(inputs, int)
        case View() | Concat() | Update():
            return node.op.compute(inputs, int)
        case Gather() if not symbolic[1]:
            return node.op.compute(inputs, int)
        case Cast(dtype) if dtype in INTEGERS and dtype.itemsize >= int32.itemsize:
            return inputs[0]
        case Cast(dtype) if dtype == bool_:
            return np.frompyfunc(bool, 1, 1)(inputs[0])
        case Elementwise(fn) if fn in _ON_SIZES and node.dtype not in FLOATS:
            return np.frompyfunc(_ON_SIZES[fn], len(inputs), 1)(*(value.astype(object) for value in inputs))
        case Reduce(Fn.ADD, axis):
            return np.apply_along_axis(lambda row: np.array(total(row), object), axis, inputs[0])
    raise ProgramError(f"it needs a size, but {node.op} of a dynamic size cannot be worked out while compiling")
