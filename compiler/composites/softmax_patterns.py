"""Recognises a softmax or a log-softmax that is written out with `exp`, `max` and `sum`.

The patterns look through views and casts, and follow an element's index down to each reduction, so it does not matter
how a row's statistic is reshaped on its way back to the row. None of these spellings guards a fully masked row, so the
operators that replace them are not `safe`, and give NaN there too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tandem.compiler.composites.rewriting import replace_nodes
from tandem.compiler.composites.softmax import LogSoftmax, Softmax, matmuls_behind
from tandem.compiler.composites.variadic_reduce import ArgExtreme, VariadicReduce
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.control import CustomVJP, Result
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, post_order
from tandem.compiler.ir.kernel import new_axis
from tandem.compiler.ir.primitives import Cast, Elementwise, Input, MatMul, Reduce, Reshape, Shape, View, replace_axis

_EXPONENTIALS = (Fn.EXP, Fn.EXP2)


def raise_softmax(graph: Graph) -> Graph:
    """Replaces each hand-written softmax of one graph, but not of its regions. Without any, it returns the graph."""
    if not any(_fn(node) in _EXPONENTIALS for node in graph.nodes):
        return graph
    raised = graph.rewrite(_raised)
    # A log-softmax that is needed anyway, as a loss's is, gives the softmax for the price of one exponential.
    if exponentials := {x for x in raised.nodes if _fn(x) is Fn.EXP and _has_own_log_softmax(x, raised)}:
        raised = replace_nodes(raised, exponentials, _exponential_as_softmax)
    return graph if (raised.outputs, raised.effects) == (graph.outputs, graph.effects) else raised


def _has_own_log_softmax(exponential: Node, graph: Graph) -> bool:
    """Whether a node is the exponential of a log-softmax that nothing else uses, and is not that one's gradient."""
    (node,) = exponential.inputs
    in_gradient = any(_fn(user) is Fn.SCALE for user in graph.users[exponential])
    if in_gradient or not isinstance((source := _bare(node)).op, LogSoftmax):
        return False
    while len(graph.users[node]) == 1 and node not in graph.outputs:
        if node is source:
            return True
        node = node.inputs[0]
    return False


def _exponential_as_softmax(node: Node) -> Node:
    source = _bare(*node.inputs)
    assert isinstance(source.op, LogSoftmax)
    softmax = cast(apply(Softmax(source.op.axis, source.op.safe), *source.inputs), node.dtype)
    return softmax if _may_drop_roundings(node, softmax) else node


def _raised(node: Node) -> Node:
    if node.dtype not in dtypes.FLOATS:
        return node
    match _fn(node):
        case Fn.DIV | Fn.MUL if any(map(_may_be_numerator, node.inputs)):
            found = _softmax(node)
        case Fn.SUB if isinstance(_bare(node.inputs[1]).op, View) and uniform_value(node.inputs[1]) is None:
            found = _log_softmax(node)
        case _:
            found = None
    return found if found and _may_drop_roundings(node, found) else node


@dataclass(frozen=True)
class _Element:
    """A node, and the element of it that goes into a given element of the pattern's root."""

    node: Node
    index: Shape

    def source(self) -> "_Element":
        """The same value, before any views and casts between floats."""
        node, index = _bare(self.node), self.index
        while isinstance(node.op, View) and (inner := node.op.source_index(index, node.inputs[0].shape)) is not None:
            node, index = _bare(node.inputs[0]), inner
        return _Element(node, index)

    def operands(self, fn: Fn) -> list["_Element"]:
        """The operands, if the value is the result of this function, and otherwise none."""
        source = self.source()
        return [_Element(x, source.index) for x in source.node.inputs] if _fn(source.node) is fn else []


class _Rows(NamedTuple):
    """The rows that a softmax normalises: the shape of its operand, and the axis that they run along."""

    shape: Shape
    axis: int


def _any_element(node: Node) -> _Element:
    return _Element(node, _index(node.shape))


def _index(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else new_axis(f"i{axis}", size) for axis, size in enumerate(shape))


def _fn(node: Node) -> Fn | None:
    return node.op.fn if isinstance(node.op, Elementwise) else None


def _bare(node: Node) -> Node:
    """The same elements before any casts between floats, factors of 1, and reshapes that were undone again."""
    found = node
    while isinstance(node.op, Reshape | Cast) or (_fn(node) is Fn.MUL and uniform_value(node.inputs[1]) == 1):
        if node.dtype not in dtypes.FLOATS or (node := node.inputs[0]).dtype not in dtypes.FLOATS:
            break
        if node.shape == found.shape:
            found = node
    return found


def _may_be_numerator(node: Node) -> bool:
    node = _bare(node)
    return _fn(_bare(node.inputs[0]) if isinstance(node.op, MatMul) else node) in _EXPONENTIALS


def _reduced(element: _Element, fn: Fn) -> tuple[Node, _Rows] | None:
    """What is reduced and along which rows, if the value is the reduction of the row that the root's element is in."""
    node, index = (source := element.source()).node, source.index
    if isinstance(node.op, Result) and node.op.index == 0:
        (node,) = node.inputs
    match node.op:
        case Reduce(found, axis) | VariadicReduce(ArgExtreme(found), (axis,)) if found is fn:
            operand = node.inputs[0]
            if index == replace_axis(_index(operand.shape), axis):
                return _bare(operand), _Rows(operand.shape, axis)
    return None


def _quotients(node: Node) -> Iterator[tuple[Node, _Element]]:
    """The ways to read a node as a numerator over a denominator."""
    if _fn(node) is Fn.DIV:
        yield _bare(node.inputs[0]), _any_element(node.inputs[1])
        return
    for numerator, factor in (node.inputs, node.inputs[::-1]):
        match _any_element(factor).operands(Fn.DIV):
            case [one, denominator] if uniform_value(one.source().node) == 1:
                yield _bare(numerator), denominator


def _softmax(node: Node) -> Node | None:
    """Matches `e / sum(e)` and `(e @ v) / sum(e)`, where e is an exponential."""
    for numerator, denominator in _quotients(node):
        if not (found := _reduced(denominator, Fn.ADD)) or _fn(found[0]) not in _EXPONENTIALS:
            continue
        exponentials, rows = found
        if _equal(numerator, exponentials):
            return cast(_normalized(exponentials, rows), node.dtype)
        along_k = isinstance(numerator.op, MatMul) and rows.axis == len(rows.shape) - 1
        if along_k and _equal(_bare(numerator.inputs[0]), exponentials):
            values = numerator.inputs[1]
            return cast(apply(numerator.op, cast(_normalized(exponentials, rows), values.dtype), values), node.dtype)
    return None


def _normalized(exponentials: Node, rows: _Rows) -> Node:
    logits = _unshifted(exponentials.inputs[0], rows)
    if _fn(exponentials) is Fn.EXP2:
        logits = call(Fn.MUL, logits, math.log(2))
    return apply(Softmax(rows.axis, safe=False), logits)


def _log_softmax(node: Node) -> Node | None:
    """Matches `x - log(sum(exp(x)))` and `x - (log(sum(exp(x - m))) + m)`."""
    x, subtrahend = _bare(node.inputs[0]), _any_element(node.inputs[1])
    if (found := _log_sum_exp(subtrahend)) and _equal(x, found[0]):
        return apply(LogSoftmax(found[1].axis, safe=False), _unshifted(node.inputs[0], found[1]))
    terms = subtrahend.operands(Fn.ADD)
    for logarithm, shift in zip(terms, reversed(terms), strict=True):
        if not (found := _log_sum_exp(logarithm)):
            continue
        match _any_element(found[0]).operands(Fn.SUB):
            case [logits, inner] if _equal(x, _bare(logits.node)) and _is_row_maximum(inner, found[1]):
                added, subtracted = shift.source(), inner.source()
                if added.index == subtracted.index and _equal(added.node, subtracted.node):
                    return apply(LogSoftmax(found[1].axis, safe=False), node.inputs[0])
    return None


def _log_sum_exp(element: _Element) -> tuple[Node, _Rows] | None:
    """The exponent z and its rows, if the value is `log(sum(exp(z)))`."""
    match element.operands(Fn.LOG):
        case [total] if (found := _reduced(total, Fn.ADD)) and _fn(found[0]) is Fn.EXP:
            return _bare(found[0].inputs[0]), found[1]
    return None


def _unshifted(exponent: Node, rows: _Rows) -> Node:
    """The exponent without the subtraction of its rows' maxima, which the softmax does itself."""
    node = _bare(exponent)
    if _fn(node) is Fn.SUB and _is_row_maximum(_any_element(node.inputs[1]), rows):
        return cast(node.inputs[0], exponent.dtype)
    if _fn(node) in (Fn.MUL, Fn.DIV) and node.dtype == exponent.dtype:
        for slot in range(2 if _fn(node) is Fn.MUL else 1):
            shifted, factor = node.inputs[slot], _any_element(node.inputs[1 - slot]).source().node
            if uniform_value(factor) is not None and (logits := _unshifted(shifted, rows)) is not shifted:
                return apply(node.op, *(logits if x is shifted else x for x in node.inputs))
    return exponent


def _is_row_maximum(element: _Element, rows: _Rows) -> bool:
    """Whether a value is made of the row's maximum and constants alone, as a maximum that is kept finite is."""

    def operands(element: _Element) -> list[_Element]:
        node, index = (source := element.source()).node, source.index
        if isinstance(node.op, Result) and isinstance(node.inputs[0].op, CustomVJP):  # As stop_gradient makes.
            return [_Element(node.inputs[0].inputs[node.op.index], index)]
        return [_Element(x, index) for x in node.inputs] if isinstance(node.op, Elementwise | Cast) else []

    leaves = [x for x in post_order([element], operands) if not operands(x)]
    maxima = [_reduced(x, Fn.MAX) for x in leaves if uniform_value(x.source().node) is None]
    return bool(maxima) and all(found and found[1] == rows for found in maxima)


def _equal(first: Node, second: Node) -> bool:
    """Whether two nodes are the same computation. A traced graph has had no CSE, so it may hold one twice."""
    pending, seen = [(first, second)], set[tuple[Node, Node]]()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        if isinstance(a.op, Input) or a.op.has_effect or (a.type, a.op, len(a.inputs)) != (b.type, b.op, len(b.inputs)):
            return False
        seen.add(pair)
        pending += zip(a.inputs, b.inputs, strict=True)
    return True


def _may_drop_roundings(spelled: Node, raised: Node) -> bool:
    """Whether the operator may replace the spelling. It keeps its steps in float32 where 16-bit tensors round each.

    Only attention takes that liberty, since it could not otherwise be fused.
    """
    steps = post_order([spelled], lambda x: x.inputs if isinstance(x.op, Cast | View) or x is spelled else ())
    if all(x.dtype == spelled.dtype for x in steps):
        return True
    source = _bare(raised)
    return isinstance(source.op, MatMul) or bool(matmuls_behind(*source.inputs))
