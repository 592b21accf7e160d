"""Simplification: constant folding, common subexpression elimination (CSE) and algebra, as a table of small rules.

A rule takes a node whose inputs are already simple and returns a better one, or None. Rules in `RULES` keep every bit
of the result. Those in `RELAXED` may move it by a rounding, and apply only when the user asks for a 16-bit precision.
Those in `STRICT` apply only when the user does not.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, reshaped
from tandem.compiler.ir.constants import constant_array, filled, uniform_value
from tandem.compiler.ir.control import CustomVJP, Loop, Match, Result
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order, topological
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Input,
    Iota,
    MatMul,
    MultiResult,
    Overwrite,
    Permute,
    Primitive,
    Reduce,
    Reshape,
    Shape,
    Shard,
    Slice,
    Update,
    View,
    replace_axis,
)
from tandem.compiler.ir.storage_types import is_matrix
from tandem.compiler.ir.symbolic import product, total, vmin
from tandem.compiler.ir.views import base_of, update_chain, update_windows
from tandem.errors import IndexRangeError

Rule: TypeAlias = Callable[[Node], Node | None]
RULES: list[Rule] = []
RELAXED: list[Rule] = []
STRICT: list[Rule] = []

FEW_ELEMENTS = 1024
"""A table of so few elements is cheaper to store than to build on the device."""
_CHOICES = (Fn.NEG, Fn.ABS, Fn.COPYSIGN, Fn.MAX, Fn.MIN, Fn.SELECT)
"""Each of these functions gives one of its operands, or that with another sign."""


def simplify(graph: Graph, precision: DType = dtypes.float32, *, annotated: bool = False) -> Graph:
    """Applies the rules until none fits. `annotated` keeps sharding annotations, and skips the precision's rules."""
    rules = RULES if annotated else [*RULES, *(STRICT if precision == dtypes.float32 else RELAXED)]
    truncated = _truncated_quotients(graph)
    simple = {node: node for node in graph.inputs}
    shared: dict[tuple[Primitive, tuple[Node, ...]], Node] = {}

    def settle(root: Node, rules: Sequence[Rule]) -> Node:
        """Simplifies a node. It recurses only into what a rule has just built, never along the graph."""
        for old in topological([root], simple):
            node = old.over(simple)
            if isinstance(node.op, Shard) and not annotated:
                simple[old] = node.inputs[0]
                continue
            if isinstance(node.op, MultiResult | Shard):
                simple[old] = node = _with_constants_inside(node)
                simple[node] = node
                continue
            key = (node.op, node.inputs)
            if key not in shared:
                better = next((result for rule in rules if (result := rule(node))), None)
                shared[key] = node if better is None else settle(better, rules)
                simple[shared[key]] = shared[key]
            simple[old] = shared[key]
        return simple[root]

    new = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if node not in new:
            with layer(node.layer):
                new[node] = settle(node.over(new), RULES if node in truncated else rules)
    simple.clear()  # `settle` refers to itself, and would keep the weights in memory until cycles are next collected.
    shared.clear()
    return graph.renewed(new)


def _truncated_quotients(graph: Graph) -> set[Node]:
    """The divisions whose result is truncated, which multiplying by the reciprocal could leave 1 short."""

    def cuts(node: Node) -> bool:
        is_floor = isinstance(node.op, Elementwise) and node.op.fn is Fn.FLOOR
        return is_floor or (isinstance(node.op, Cast) and node.dtype in dtypes.INTEGERS)

    def sources(node: Node) -> list[Node]:
        passes_on = isinstance(node.op, View) or (isinstance(node.op, Elementwise) and node.op.fn in _CHOICES)
        return [x for x in node.inputs if x.dtype in dtypes.FLOATS] if passes_on or cuts(node) else []

    return {x for x in post_order(filter(cuts, graph.nodes), sources) if x.op == Elementwise(Fn.DIV)}


def _with_constants_inside(node: Node) -> Node:
    """Moves the constants that a loop or a branch reads into its regions, where they fold and have their layout."""
    if not isinstance(node.op, Loop | Match):
        return node
    first, operands = node.op.carried if isinstance(node.op, Loop) else 0, node.inputs[node.op.selectors :]
    moved = {i for i, x in enumerate(operands) if i >= first and isinstance(base_of(x).op, Constant | Iota)}

    def inside(region: Graph) -> Graph:
        region = region.inlined(operands[i] if i in moved else x for i, x in enumerate(region.inputs))
        return Graph.region((x for i, x in enumerate(region.inputs) if i not in moved), region.outputs, region.effects)

    kept = (x for i, x in enumerate(node.inputs, -node.op.selectors) if i not in moved)
    return replace(node, op=node.op.map_regions(inside), inputs=tuple(kept)) if moved else node


def rule(function: Rule) -> Rule:
    RULES.append(function)
    return function


def relaxed(function: Rule) -> Rule:
    RELAXED.append(function)
    return function


def strict(function: Rule) -> Rule:
    STRICT.append(function)
    return function


@rule
def drop_custom_gradient(node: Node) -> Node | None:
    if isinstance(node.op, Result) and isinstance(node.inputs[0].op, CustomVJP):
        return node.inputs[0].inputs[node.op.index]
    return None


@rule
def empty_result(node: Node) -> Node | None:
    if 0 in node.shape and not isinstance(node.op, Input) and uniform_value(node) is None:
        return filled(np.zeros((), node.dtype), node.shape)
    return None


@rule
def fold_constants(node: Node) -> Node | None:
    """Evaluates a node of constants, unless that would grow them. Broadcasts and transposes stay, as views are free."""
    bases = [source.inputs[0] if isinstance(source.op, Broadcast | Permute) else source for source in node.inputs]
    if not all(isinstance(base.op, Constant) for base in bases):
        return None
    if isinstance(node.op, Constant | Input | Broadcast | Permute) or any(x.dims for x in (node, *node.inputs)):
        return None
    room = total(product(base.shape) for base in bases) + (
        FEW_ELEMENTS if isinstance(node.op, Iota | Concat | Gather) else 0
    )
    if product(node.shape) > room or _widens_quantized_weights(node):
        return None
    with np.errstate(all="ignore"), suppress(IndexRangeError):  # That is an error only if the node runs.
        return apply(Constant(constant_array(node)))
    return None


def _widens_quantized_weights(node: Node) -> bool:
    """Whether a node casts a matrix of constant bytes to floats. They stay bytes in the program and in memory."""
    if not isinstance(node.op, Cast) or node.dtype not in dtypes.FLOATS:
        return False
    codes = base_of(node.inputs[0])
    is_bytes = isinstance(codes.op, Constant) and codes.dtype in (dtypes.int8, dtypes.uint8)
    return is_bytes and is_matrix(codes) and product(codes.shape) > FEW_ELEMENTS


def is_dequantized(node: Node) -> bool:
    """Whether a node is elementwise work on quantised weights that folding has left as bytes."""
    steps = post_order([node], lambda x: x.inputs if isinstance(x.op, Elementwise | Cast) else ())
    return any(map(_widens_quantized_weights, steps))


@rule
def gather_before_dequantizing(node: Node) -> Node | None:
    """Only the rows that are looked up in a quantised embedding table are dequantised."""
    if not isinstance(node.op, Gather) or not is_dequantized(table := node.inputs[0]):
        return None

    def rows(x: Node) -> Node:
        value = uniform_value(x)
        return apply(node.op, x, node.inputs[1]) if value is None else filled(value, node.shape)

    return apply(table.op, *map(rows, table.inputs))


@rule
def drop_identity(node: Node) -> Node | None:
    match node.op:
        case Reshape() | Broadcast() | Cast() | Slice(start=0, step=1) if node.type == node.inputs[0].type:
            return node.inputs[0]
        case Permute(axes) if list(axes) == sorted(axes):
            return node.inputs[0]
        case Concat() if len(node.inputs) == 1:
            return node.inputs[0]
        case Overwrite() if 0 in node.inputs[-1].shape:
            return node.inputs[0]
        case Update(starts, steps) if node.type == node.inputs[1].type and {*starts} <= {0} and {*steps} <= {1}:
            return node.inputs[1]
    return None


@rule
def merge_views(node: Node) -> Node | None:
    if not isinstance(node.op, View):
        return None
    (source,) = node.inputs
    match node.op, source.op:
        case (Reshape(), Reshape()) | (Broadcast(), Broadcast()):
            return apply(node.op, *source.inputs)
        case Permute(outer), Permute(inner):
            return apply(Permute(tuple(inner[axis] for axis in outer)), *source.inputs)
        case Slice(axis, start, step, length), Slice(inner_axis, first, stride) if axis == inner_axis:
            return apply(Slice(axis, first + start * stride, step * stride, length), *source.inputs)
        case Slice(_, start, step, length), Iota(first, stride):
            return apply(Iota(first + start * stride, step * stride, length))
        case _, Broadcast() if (value := uniform_value(source)) is not None:
            return filled(value, node.shape)
    return None


@rule
def join_updates(node: Node) -> Node | None:
    """Updates that lie end to end along a whole axis become a concatenation."""
    chain = update_chain(node)[1]
    for axis, size in enumerate(node.shape if len(chain) > 1 else ()):
        others = [(0, length) for length in replace_axis(node.shape, axis)]
        spans = [(update_windows(x), x.inputs[1]) for x in chain]
        if all(windows and windows[:axis] + windows[axis + 1 :] == others for windows, _ in spans):
            following, parts = {windows[axis][0]: part for windows, part in spans}, list[Node]()
            while part := following.pop(total(x.shape[axis] for x in parts), None):
                parts.append(part)
            if len(parts) == len(chain) and total(x.shape[axis] for x in parts) == size:
                return apply(Concat(axis), *parts)
    return None


@rule
def merge_casts(node: Node) -> Node | None:
    """A cast that loses nothing need not happen before another. One that rounds or wraps must."""
    if isinstance(node.op, Cast) and isinstance((middle := node.inputs[0]).op, Cast):
        (source,) = middle.inputs
        if dtypes.holds(middle.dtype, source.dtype):
            return apply(node.op, source)
    return None


@rule
def cancel_casts_around_views(node: Node) -> Node | None:
    """A widened tensor that is only rearranged and then narrowed again, as a cotangent often is, needs neither cast."""
    if type(node.op) is not Cast:
        return None
    views = [node.inputs[0]]
    while isinstance(views[-1].op, Reshape | Permute):
        views.append(views[-1].inputs[0])
    wide = views.pop()
    if type(wide.op) is not Cast or wide.inputs[0].dtype != node.dtype or not dtypes.holds(wide.dtype, node.dtype):
        return None
    return reduce(lambda x, view: apply(view.op, x), reversed(views), wide.inputs[0])


@rule
def compute_before_broadcast(node: Node) -> Node | None:
    if not isinstance(node.op, Elementwise | Cast) or not all(isinstance(x.op, Broadcast) for x in node.inputs):
        return None
    sources = [source.inputs[0] for source in node.inputs]
    shape = _covering_shape([source.shape for source in sources])
    if shape == node.shape:
        return None
    return apply(Broadcast(node.shape), apply(node.op, *(apply(Broadcast(shape), source) for source in sources)))


@rule
def gather_before_broadcast(node: Node) -> Node | None:
    if not isinstance(node.op, Gather) or not isinstance((wide := node.inputs[1]).op, Broadcast) or node.dims:
        return None
    (table, _), (indices,) = node.inputs, wide.inputs
    aligned = reshaped(indices, *(1,) * (len(wide.shape) - len(indices.shape)), *indices.shape)
    return apply(Broadcast(node.shape), apply(node.op, table, aligned))


@rule
def extreme_before_broadcast(node: Node) -> Node | None:
    if node.op not in (Reduce(Fn.MAX, 0), Reduce(Fn.MIN, 0)) or node.shape:
        return None
    (x,) = node.inputs
    wide = x.inputs[0] if isinstance(x.op, Reshape) else x
    if not isinstance(wide.op, Broadcast) or vmin(x.shape[0]) == 0:
        return None
    return apply(node.op, reshaped(wide.inputs[0], product(wide.inputs[0].shape)))


def _covering_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


@rule
def algebra(node: Node) -> Node | None:
    if not isinstance(node.op, Elementwise):
        return None
    values = [None if (value := uniform_value(source)) is None else value.item() for source in node.inputs]
    first, last = node.inputs[0], node.inputs[-1]
    whole = node.dtype not in dtypes.FLOATS  # For floats, -0 + 0 is +0.
    match node.op.fn, values:
        case Fn.SCALE, [a, b] if a or (b is not None and np.isfinite(b)):
            return call(Fn.MUL, first, last)
        case Fn.MUL | Fn.DIV | Fn.FLOOR_DIV, [_, 1]:
            return first
        case Fn.MUL, [1, _]:
            return last
        case Fn.ADD | Fn.SUB | Fn.OR | Fn.XOR, [_, 0] if whole:
            return first
        case Fn.SUB, [_, float(zero)] if zero == 0 and not np.signbit(zero):
            return first
        case Fn.AND, [_, True] if node.dtype == dtypes.bool_:
            return first
        case Fn.AND, [True, _] if node.dtype == dtypes.bool_:
            return last
        case Fn.MUL, [0, _] | [_, 0] if whole:
            return filled(np.zeros((), node.dtype), node.shape)
        case Fn.ADD | Fn.OR | Fn.XOR, [0, _] if whole:
            return last
        case Fn.NEG, _ if first.op == node.op:
            return first.inputs[0]
        case Fn.SELECT, [bool(condition), _, _]:
            return node.inputs[1] if condition else last
        case Fn.DIV, [_, float(divisor)] if abs(np.frexp(divisor)[0]) == 0.5 and 2.0**-100 < abs(divisor) < 2.0**100:
            return call(Fn.MUL, first, filled(np.array(1 / divisor, node.dtype), node.shape))
    return None


@rule
def trivial_sums(node: Node) -> Node | None:
    match node.op:
        case Reduce(_, axis) if node.inputs[0].shape[axis] == 1:
            return apply(Reshape(node.shape), *node.inputs)
        case Reduce(fn, axis) if node.inputs[0].shape[axis] == 0 and node.dtype in dtypes.FLOATS:
            return filled(identity(fn, node.dtype), node.shape)
        case MatMul() if node.inputs[0].shape[-1] == 0:
            return filled(np.zeros((), node.dtype), node.shape)
    return None


@strict
def take_accurate_formula(node: Node) -> Node | None:
    return node.inputs[0] if node.op == Elementwise(Fn.RELAXED) else None


@relaxed
def take_quick_formula(node: Node) -> Node | None:
    return node.inputs[1] if node.op == Elementwise(Fn.RELAXED) else None


@relaxed
def multiply_by_reciprocal(node: Node) -> Node | None:
    """A divisor that serves many elements is inverted once."""
    if node.op != Elementwise(Fn.DIV) or not isinstance(node.inputs[1].op, Broadcast):
        return None
    (divisor,) = node.inputs[1].inputs
    if product(divisor.shape) == product(node.shape):
        return None
    if divisor.op == Elementwise(Fn.SQRT):
        inverse = call(Fn.RSQRT, *divisor.inputs)
    else:
        inverse = call(Fn.DIV, filled(np.ones((), node.dtype), divisor.shape), divisor)
    return call(Fn.MUL, node.inputs[0], apply(Broadcast(node.shape), inverse))
