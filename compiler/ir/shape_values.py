"""Works out small integer tensors that depend only on sizes, such as the shape that a model computes for a reshape."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tandem.compiler.ir.control import CustomVJP, Result
from tandem.compiler.ir.dtypes import FLOATS, INTEGERS, Array, bool_, int32
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, post_order
from tandem.compiler.ir.primitives import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Input,
    Iota,
    MultiResult,
    Reduce,
    Update,
    View,
)
from tandem.compiler.ir.symbolic import Expr, Size, floor_div, maximum, minimum, product, vmax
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
    Fn.LT: lambda a, b: bool(a < b),
    Fn.LE: lambda a, b: bool(a <= b),
    Fn.EQ: lambda a, b: not (a - b),
    Fn.SELECT: lambda condition, a, b: a if condition else b,
}
_ON_SIZES.update(ARITHMETIC)


_MOST_ELEMENTS = 1 << 16


class DataDependence(ProgramError):
    def __init__(self, name: str) -> None:
        self.name = name
        super().__init__(f"it needs a constant or a size, but its value depends on the data in input {name!r}")


class ShapeValues:
    """Interprets a graph over arrays whose elements may be symbolic, and remembers each node it has met."""

    def __init__(self) -> None:
        self._values: dict[Node, Any] = {}
        self._equals: dict[Node, Node] = {}
        self._inputs: dict[Node, Input | None] = {}
        """For each node, one of the inputs that it depends on."""

    def equate(self, node: Node, other: Node) -> None:
        """Tells it that a region's input stands for a node outside."""
        if node is not other:
            self._equals[node] = other

    def __call__(self, root: Node) -> Array:
        for node in post_order([root], self._sources, self._inputs):
            own = node.op if isinstance(node.op, Input) and node not in self._equals else None
            self._inputs[node] = own or next(filter(None, map(self._inputs.get, self._sources(node))), None)
        if needed := self._inputs[root]:
            raise DataDependence(needed.name)
        for node in post_order([root], self._sources, self._values):
            operands = [self._values[source] for source in self._sources(node)]
            if isinstance(node.op, CustomVJP) or node in self._equals:
                self._values[node] = operands[0] if node in self._equals else operands
                continue
            value = np.asarray(_compute(node, operands))
            symbolic = value.dtype == object and any(isinstance(item, Expr) for item in value.flat)
            self._values[node] = value if symbolic else value.astype(node.dtype, copy=False)
        return np.asarray(self._values[root])

    def _sources(self, node: Node) -> Sequence[Node]:
        return [self._equals[node]] if node in self._equals else node.inputs


def _compute(node: Node, inputs: list[Array]) -> Any:
    symbolic = [isinstance(value, np.ndarray) and value.dtype == object for value in inputs]
    match node.op:
        case MultiResult():
            raise ProgramError("it needs a constant or a size, but its value comes from a branch or a loop")
        case op if not isinstance(op, Constant) and vmax(product(node.shape)) > _MOST_ELEMENTS:
            raise ProgramError(f"it needs a constant or a size, but its value comes from a large tensor, {node.type}")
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
        case Reduce(fn, axis):
            return np.apply_along_axis(lambda row: np.array(reduce(ARITHMETIC[fn], row), object), axis, inputs[0])
    raise ProgramError(f"it needs a size, but {node.op} of a dynamic size cannot be worked out while compiling")
