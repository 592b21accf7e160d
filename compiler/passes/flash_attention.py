"""Finds attention, and its gradient, in a graph, so that its scores are computed where they are used and never stored.

A *region* is a shallow product and all that follows from it element by element. If it holds a softmax, and only
products and reductions along its rows use it, each of those gets a copy of its own, which fusion then takes into one
kernel. So any function of the scores will do, and a gradient needs no rule: it is three more such products.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, transposed
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.flash_attention import Attend, Scores, SplitLogSumExp, Summary
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Hint,
    Iota,
    MatMul,
    Permute,
    Reduce,
    Reshape,
    Slice,
    View,
)
from tandem.compiler.ir.symbolic import Size, product, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.value_ranges import ValueRanges
from tandem.compiler.ir.views import merges_axes
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target

_LEAST_POSITIONS = 64
"""With fewer, tiles are mostly empty."""
_MOST_RANK = 5
_CHEAP = 48
"""A mask or a bias of at most so many nodes is computed again rather than read."""
_MOST_STEPS = 96
"""A square of more is stored."""
_MODERATE = 4096
"""Beside a number of this size, float32 keeps a log-sum-exp to 2e-4, which is finer than a 16-bit weight."""


def fuse_attention(graph: Graph, target: Target) -> Graph:
    if not target.head_width or not (scores := _scores(graph, target)):
        return graph
    if (shorter := _with_short_sums(graph, scores)) is not graph:
        scores = _scores(graph := simplify(shorter, target.precision), target)
    return _Copier(graph, scores).graph


def _scores(graph: Graph, target: Target) -> set[Node]:
    """The nodes of all regions that can be fused."""
    regions: dict[Node, list[Node]] = {}
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for source in node.inputs:
            users[source].append(node)
        if _is_shallow(node, target):
            regions[node] = [node]
        elif _keeps_elements(node) and (met := [regions[x] for x in node.inputs if x in regions]):
            largest = regions[node] = max(met, key=len)
            for other in {id(x): x for x in met if x is not largest}.values():
                largest += other
                regions |= dict.fromkeys(other, largest)
            largest.append(node)
    softened = {id(region): region for node, region in regions.items() if _logits(node)}.values()
    members, outputs = {node for region in softened for node in region}, set(graph.outputs)

    def takes(user: Node, node: Node) -> bool:
        if isinstance(user.op, MatMul) and user not in members:
            other, width = (
                (user.inputs[1], user.shape[-1]) if node is user.inputs[0] else (user.inputs[0], user.shape[-2])
            )
            return other not in members and not user.op.full_precision and _is_narrow(other, width, target)
        return _keeps_elements(user) or (_is_along_rows(user) and user.dtype == dtypes.float32)

    def only_weighs_values(region: list[Node]) -> bool:
        products = [user for x in region for user in users[x] if isinstance(user.op, MatMul) and user not in members]
        shallow = sum(isinstance(x.op, MatMul) for x in region)
        sums = sum(isinstance(user.op, Reduce) for x in region for user in users[x])  # A softmax has two.
        return (len(products), shallow, sums) == (1, 1, 2) and _logits(_uncast(products[0].inputs[0])) is not None

    fused = (r for r in softened if outputs.isdisjoint(r) and all(takes(user, x) for x in r for user in users[x]))
    return {node for region in fused if target.attends_again or only_weighs_values(region) for node in region}


def _uncast(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, Cast) else node


def _is_shallow(node: Node, target: Target) -> bool:
    if node.op != MatMul() or len(node.shape) > _MOST_RANK or unbacked(*node.shape):
        return False
    large = _is_square(node) and vmax(product(node.shape)) >= target.least_scores
    return large and _is_narrow(node.inputs[0], node.inputs[0].shape[-1], target)


def _is_square(node: Node) -> bool:
    return len(node.shape) > 1 and min(map(vmax, node.shape[-2:])) >= _LEAST_POSITIONS


def _is_recomputable(node: Node) -> bool:
    return isinstance(node.op, Elementwise | Cast | View) and not merges_axes(node)


def _is_narrow(operand: Node, width: Size, target: Target) -> bool:
    stored = target.precision if operand.dtype == dtypes.float32 else operand.dtype
    return stored in (dtypes.bfloat16, dtypes.float16) and isinstance(width, int) and 1 < width <= target.head_width


def _keeps_elements(node: Node) -> bool:
    return isinstance(node.op, Elementwise | Cast) or (isinstance(node.op, Permute) and node.op == transposed(node).op)


def _is_along_rows(node: Node) -> bool:
    return isinstance(node.op, Reduce) and node.op.axis == len(node.shape)


def _logits(node: Node) -> Node | None:
    """What the node is the softmax of, along its rows, in the steps that `td.softmax` takes."""

    def parts(x: Node | None, fn: Fn) -> tuple[Node, ...] | tuple[None, None, None]:
        return x.inputs if x and x.op == Elementwise(fn) else (None, None, None)

    def column(x: Node | None) -> Node | None:
        return x.inputs[0] if x and isinstance(x.op, Broadcast) else None

    def folds(x: Node | None, fn: Fn, source: Node | None) -> bool:
        kept = x is not None and x.op == Reshape((*node.shape[:-1], 1))
        return bool(
            x and kept and x.inputs[0].op == Reduce(fn, len(node.shape) - 1) and x.inputs[0].inputs[0] is source
        )

    def equals(x: Node | None, value: float) -> bool:
        return x is not None and bool(uniform_value(x) == value)

    weights, inverse = parts(node, Fn.MUL)[:2]
    logits, shift = parts(parts(weights, Fn.EXP)[0], Fn.SUB)[:2]
    one, divisor = parts(column(inverse), Fn.DIV)[:2]
    (total, least), (empty, zero, peak) = parts(divisor, Fn.MAX)[:2], parts(column(shift), Fn.SELECT)
    tested, lowest = parts(empty, Fn.EQ)[:2]
    constants = equals(one, 1) and equals(least, 1) and equals(zero, 0) and equals(lowest, -np.inf)
    found = constants and tested is peak and folds(total, Fn.ADD, weights) and folds(peak, Fn.MAX, logits)
    return logits if found and node.dtype == dtypes.float32 else None


def _may_be_huge(logits: Node, ranges: ValueRanges) -> bool:
    """Whether a finite number that is added to the scores may be far larger than they are, as a padding mask is."""
    bounds: dict[Node, float] = {}
    for node in post_order([logits], lambda x: x.inputs if x.dtype in dtypes.FLOATS and _is_recomputable(x) else ()):
        given = [bounds.get(x, math.inf) for x in node.inputs]
        match node.op:
            case _ if node.dtype not in dtypes.FLOATS:
                bounds[node] = max(map(abs, ranges[node]))
            case Constant(array):
                bounds[node] = float(np.abs(array[np.isfinite(array)]).max(initial=0))
            case MatMul() | Elementwise(Fn.TANH):
                bounds[node] = 1
            case Elementwise(Fn.MUL):
                bounds[node] = math.prod(given)
            case Elementwise(Fn.ADD | Fn.SUB | Fn.NEG | Fn.ABS | Fn.MAX | Fn.MIN | Fn.SELECT) | Cast() | View():
                bounds[node] = sum(given)
            case _:
                bounds[node] = math.inf
    return not bounds[logits] <= _MODERATE


def _with_short_sums(graph: Graph, scores: set[Node]) -> Graph:
    """The row sums of `(a @ b) * w` are those of `a * (w @ b.T)`. In a gradient that product is attention's result."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        terms = node.inputs[0] if _is_along_rows(node) and node.op == Reduce(Fn.ADD, len(node.shape)) else None
        if terms in scores and terms and terms.op in (Elementwise(Fn.SCALE), Elementwise(Fn.MUL)):
            cotangent, weights = terms.inputs
            if isinstance(cotangent.op, MatMul) and cotangent in scores and _logits(weights):
                with layer(node.layer):
                    a, b = new[cotangent].inputs
                    result = cast(apply(MatMul(), cast(new[weights], b.dtype), transposed(b)), b.dtype)
                    new[node] = apply(node.op, apply(terms.op, cast(a, node.dtype), cast(result, node.dtype)))
    return graph.renewed(new) if any(old is not x for old, x in new.items()) else graph


class _Copier:
    def __init__(self, graph: Graph, scores: set[Node]) -> None:
        self._scores, self._ranges = scores, ValueRanges(graph.nodes)
        self._new: dict[Node, Node] = {}
        self._shifts: dict[Node, list[Node]] = {}
        """For each softmax, the terms of its log-sum-exp."""
        self._operands: dict[Node, Node | None] = {}
        self._costs: dict[Node, int] = {}
        """Of what is computed again: functions of positions alone, and squares made from little else."""
        for node in graph.nodes:
            with layer(node.layer):
                self._visit(node)
        self.graph = graph.renewed(self._new)

    def _visit(self, node: Node) -> None:
        self._new[node] = node.over(self._new)
        if isinstance(node.op, Iota) or uniform_value(node) is not None or _ramp(node):
            self._costs[node] = 1
        elif _is_recomputable(node):
            read = (x for x in node.inputs if _is_square(node) and not (_is_square(x) and _is_recomputable(x)))
            costs = dict.fromkeys(read, 0) | {x: self._costs[x] for x in node.inputs if x in self._costs}
            if (cost := sum(costs.get(x, _CHEAP) for x in node.inputs)) < _CHEAP:
                self._costs[node] = cost + 1
        if node in self._scores:
            if logits := _logits(node):
                self._shifts[node] = self._log_sum_exp(logits)
        elif not self._scores.isdisjoint(node.inputs):
            self._new[node] = self._user(node)

    def _log_sum_exp(self, logits: Node) -> list[Node]:
        """One term where the logits are of the scores' own size, and otherwise two, each stored densely."""
        axis = len(logits.shape) - 1
        if not _may_be_huge(logits, self._ranges):
            return [apply(Summary(Fn.ADD, axis, softmax=True), self._copy(logits))]
        terms = apply(SplitLogSumExp(Fn.ADD, axis, softmax=True), self._copy(logits))
        stored = apply(Hint(stored=True), transposed(terms))
        return [transposed(apply(Slice(axis - 1, i, 1, 1), stored)) for i in range(2)]

    def _user(self, node: Node) -> Node:
        if isinstance(node.op, Reduce):
            return apply(Summary(node.op.fn, node.op.axis, softmax=False), self._copy(node.inputs[0]))
        a, b = node.inputs
        if b in self._scores:
            return transposed(apply(Attend(softmax=False), transposed(self._copy(b)), transposed(self._new[a])))
        logits = _logits(_uncast(a))
        return apply(Attend(softmax=bool(logits)), self._copy(logits or a), self._new[b])

    def _copy(self, root: Node) -> Node:
        copies: dict[Node, Node] = {}

        def parts(node: Node) -> tuple[Node, ...]:
            if node in self._shifts and (logits := _logits(node)):
                return (logits,)
            return () if isinstance(node.op, MatMul) else node.inputs

        for node in post_order([root], lambda node: [x for x in parts(node) if x in self._scores]):
            inputs = tuple(copies.get(x) or self._operand(x) for x in parts(node))
            if node in self._shifts:
                shifts = (apply(Broadcast(node.shape), reshaped(x, *node.shape[:-1], 1)) for x in self._shifts[node])
                copies[node] = call(Fn.EXP, reduce(partial(call, Fn.SUB), shifts, *inputs))
            else:
                copies[node] = replace(node, inputs=inputs) if inputs else replace(self._new[node], op=Scores())
        return copies[root]

    def _operand(self, node: Node) -> Node:
        """A square that takes many steps, as dropout's mask does, would not fit in the kernel, and is stored."""
        if node not in self._operands:
            steps = post_order([node], lambda x: x.inputs if isinstance(x.op, Elementwise | Cast) else ())
            costly = _is_square(node) and len(steps) > _MOST_STEPS
            self._operands[node] = apply(Hint(stored=True), self._new[node]) if costly else None
        return self._operands[node] or self._recomputed(node)

    def _recomputed(self, node: Node) -> Node:
        """As a tree, since the positions of rows and of keys may be one node."""
        if node in self._costs and node.inputs:
            return replace(node, inputs=tuple(map(self._recomputed, node.inputs)))
        return _ramp(node) or self._new[node]


def _ramp(node: Node) -> Node | None:
    """A constant that counts in equal steps, as the positions that it was folded from."""
    if not isinstance(node.op, Constant) or node.dtype not in (dtypes.int32, dtypes.int64):
        return None
    values = node.op.array.reshape(-1).astype(np.int64)
    if len(values) < 2 or len(values) not in node.shape or np.ptp(steps := np.diff(values)):
        return None
    return cast(reshaped(apply(Iota(int(values[0]), int(steps[0]), len(values))), *node.shape), node.dtype)
