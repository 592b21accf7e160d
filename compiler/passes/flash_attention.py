"""Flash attention: rewrites attention and its gradient so that the scores are never materialised.

A *score region* is a QKᵀ matmul and all that follows from it element by element, a `Softmax` included. If only matmuls
and reductions along its rows use a region, each of those gets a copy of its own, which fusion then takes into one
kernel with an online softmax. So any `score_mod` will do, and the gradient needs no rule: it is three more such
matmuls, which rematerialise the weights from each row's log-sum-exp.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial, reduce
from itertools import count, pairwise

import numpy as np

from tandem.compiler.composites.axes import broadcast, narrow
from tandem.compiler.composites.rewriting import decompose_nodes
from tandem.compiler.composites.softmax import LogSumExp, Softmax, fills_tiles
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, transposed
from tandem.compiler.ir.constants import filled, uniform_value
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.flash_attention import Attend, Scores, SplitLogSumExp, Summary
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order
from tandem.compiler.ir.primitives import (
    Cast,
    Constant,
    Elementwise,
    Hint,
    Iota,
    MatMul,
    Permute,
    Reduce,
    View,
)
from tandem.compiler.ir.symbolic import Size, product, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.value_ranges import ValueRanges
from tandem.compiler.ir.views import before_batching, merges_axes
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target

_MOST_RANK = 5
_MOST_RECOMPUTED = 48
"""A mask or a bias of fewer nodes than this is recomputed in the kernel rather than read."""
_MOST_FUSED = 96
"""A mask or a bias of more nodes than this, such as dropout's, is materialised."""
_MODERATE = 4096
"""Beside a number of this size, float32 keeps a log-sum-exp to 2e-4, which is finer than a 16-bit weight."""


def fuse_attention(graph: Graph, target: Target) -> Graph:
    """Fuses the score regions that the target can, and decomposes each `Softmax` outside them."""
    if not target.max_head_dim:
        return graph
    scores = _fusible_scores(graph, target)
    if scores and (shorter := _with_row_sums_from_output(graph, scores)) is not graph:
        scores = _fusible_scores(graph := simplify(shorter, target.precision), target)
    # A decomposition may repeat what another user of the logits computes, and CSE cannot follow rematerialisation.
    if shared := {x for x in _softmaxes(graph) if x.inputs[0] not in scores and len(graph.users[x.inputs[0]]) > 1}:
        scores = _fusible_scores(graph := simplify(decompose_nodes(graph, shared), target.precision), target)
    if scores:
        graph = _Rematerializer(graph, scores, target).graph
    return decompose_nodes(graph, unfused) if (unfused := _softmaxes(graph)) else graph


def _softmaxes(graph: Graph) -> set[Node]:
    return {node for node in graph.nodes if isinstance(node.op, Softmax | LogSumExp)}


def _score_regions(graph: Graph, target: Target) -> list[list[Node]]:
    """Finds the score regions of a graph.

    Regions that meet, as those of the scores and of their gradient do, become one.
    """
    regions: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if _is_score_matmul(node, target):
            regions[node] = [node]
        elif _continues_region(node) and (met := [regions[x] for x in node.inputs if x in regions]):
            largest = regions[node] = max(met, key=len)
            for other in {id(x): x for x in met if x is not largest}.values():
                largest += other
                regions |= dict.fromkeys(other, largest)
            largest.append(node)
    return list({id(region): region for region in regions.values()}.values())


def _fusible_scores(graph: Graph, target: Target) -> set[Node]:
    """The nodes of the score regions to fuse. Where two regions share a matmul, one with a softmax comes first."""
    fused: set[Node] = set()
    for region in sorted(_score_regions(graph, target), key=_has_softmax, reverse=True):
        types = {_stored_type(x.inputs[0], target) for x in region if isinstance(x.op, MatMul)}
        supported = types.issubset(target.attention_gradient_types) or _is_forward_only(region, graph, target)
        if supported and _is_attention(region, graph) and _is_fusible(region, fused, graph, target):
            fused.update(region)
    return fused


def _is_fusible(region: list[Node], fused: set[Node], graph: Graph, target: Target) -> bool:
    """Whether a kernel can take each use of a region, given the nodes of the regions that are fused already."""
    unstored = fused.union(region)

    def can_fuse(user: Node, node: Node) -> bool:
        if not isinstance(user.op, MatMul):
            keeps_rows = _continues_region(user) or isinstance(user.op, LogSumExp)
            return keeps_rows or (_reduces_rows(user) and user.dtype == dtypes.float32)
        is_lhs = node is user.inputs[0]
        other, head_dim = (user.inputs[1], user.shape[-1]) if is_lhs else (user.inputs[0], user.shape[-2])
        return unstored.isdisjoint((user, other)) and not user.op.full_precision and _fits_head(other, head_dim, target)

    if not set(graph.outputs).isdisjoint(region) or not unstored.isdisjoint(_score_operands(region)):
        return False
    return all(can_fuse(user, node) for node in region for user in graph.users[node])


def _has_softmax(region: list[Node]) -> bool:
    return any(isinstance(node.op, Softmax) for node in region)


def _score_operands(region: list[Node]) -> list[Node]:
    return [x for node in region if isinstance(node.op, MatMul) for x in node.inputs]


def _is_attention(region: list[Node], graph: Graph) -> bool:
    """Whether a region has a softmax, or else weighs values by a function of two batched tensors' matmul.

    The second is sigmoid or linear attention. An MLP looks alike, but shares one matrix over its batch.
    """
    if _has_softmax(region):
        return True
    weighs = any(isinstance(user.op, MatMul) for node in region for user in graph.users[node])
    return weighs and all(len(before_batching(x).shape) > 2 for x in _score_operands(region))


def _is_forward_only(region: list[Node], graph: Graph, target: Target) -> bool:
    """Whether a region is one QKᵀ and one softmax, whose only user is the PV matmul."""
    users = [user for node in region for user in graph.users[node] if not _continues_region(user)]
    users = [user for user in users if not (target.attention_trains and isinstance(user.op, LogSumExp))]
    matmuls, softmaxes = (sum(isinstance(node.op, kind) for node in region) for kind in (MatMul, Softmax))
    if (len(users), matmuls, softmaxes) != (1, 1, 1):
        return False
    return isinstance(users[0].op, MatMul) and _from_softmax(users[0].inputs[0], set(region), target) is not None


def _from_softmax(weights: Node, scores: Set[Node], target: Target) -> list[Node] | None:
    """Returns a softmax and the steps from it to some weights, if those only round it, scale it and drop parts."""
    steps = [weights]
    while not isinstance((node := steps[-1]).op, Softmax):
        inside = [x for x in node.inputs if x in scores]
        match node.op:
            case Cast() if node.dtype in dtypes.FLOATS:
                pass
            case _ if not target.attention_trains:
                return None
            case Elementwise(Fn.MUL) if len(inside) == 1:
                pass
            case Elementwise(Fn.DIV) if inside == [node.inputs[0]]:
                pass
            case Elementwise(Fn.SELECT) if len(inside) == 1 and any(uniform_value(x) == 0 for x in node.inputs[1:]):
                pass
            case _:
                return None
        steps += inside
    return steps[::-1]


def _is_score_matmul(node: Node, target: Target) -> bool:
    if node.op != MatMul() or len(node.shape) > _MOST_RANK or unbacked(*node.shape):
        return False
    large = fills_tiles(node.shape) and vmax(product(node.shape)) >= target.least_scores
    return large and _fits_head(node.inputs[0], node.inputs[0].shape[-1], target)


def _is_recomputable(node: Node) -> bool:
    return isinstance(node.op, Elementwise | Cast | View) and not merges_axes(node)


def _fits_head(operand: Node, head_dim: Size, target: Target) -> bool:
    """Whether the target's kernel takes a matmul operand of this type and head dimension."""
    fits = isinstance(head_dim, int) and 1 < head_dim <= target.max_head_dim
    return fits and _stored_type(operand, target) in target.attention_types


def _stored_type(operand: Node, target: Target) -> dtypes.DType:
    return target.precision if operand.dtype == dtypes.float32 else operand.dtype


def _continues_region(node: Node) -> bool:
    if isinstance(node.op, Permute):
        return node.op == transposed(node).op
    return isinstance(node.op, Elementwise | Cast | Softmax)


def _reduces_rows(node: Node) -> bool:
    return isinstance(node.op, Reduce) and node.op.axis == len(node.shape)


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


def _with_row_sums_from_output(graph: Graph, scores: set[Node]) -> Graph:
    """Computes the gradient's `rowsum(dP * P)` as `rowsum(dO * O)`, which needs no scores, as FlashAttention does."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        terms = node.inputs[0] if node.op == Reduce(Fn.ADD, len(node.shape)) else None
        if terms and terms in scores and terms.op in (Elementwise(Fn.SCALE), Elementwise(Fn.MUL)):
            cotangent, weights = terms.inputs
            if isinstance(cotangent.op, MatMul) and cotangent in scores and isinstance(weights.op, Softmax):
                with layer(node.layer):
                    a, b = new[cotangent].inputs
                    result = cast(apply(MatMul(), cast(new[weights], b.dtype), transposed(b)), b.dtype)
                    new[node] = apply(node.op, apply(terms.op, cast(a, node.dtype), cast(result, node.dtype)))
    return graph.renewed(new) if any(old is not x for old, x in new.items()) else graph


class _Rematerializer:
    """Gives each user of a score region its own copy of the region."""

    def __init__(self, graph: Graph, scores: set[Node], target: Target) -> None:
        self._scores, self._ranges, self._target = scores, ValueRanges(graph.nodes), target
        self._new: dict[Node, Node] = {}
        self._log_sum_exps: dict[Node, list[Node]] = {}
        """For each softmax, the terms of its log-sum-exp."""
        self._numbers = defaultdict[Node, int](count(1).__next__)
        """A number for the logits of each softmax."""
        self._copies = defaultdict[Node, Iterator[int]](count)
        self._materialized: dict[Node, Node | None] = {}
        self._costs: dict[Node, int] = {}
        """The node counts of what kernels recompute: functions of positions, and masks made from smaller tensors."""
        for node in graph.nodes:
            with layer(node.layer):
                self._visit(node)
        self.graph = graph.renewed(self._new)

    def _visit(self, node: Node) -> None:
        self._new[node] = node.over(self._new)
        if isinstance(node.op, Iota) or uniform_value(node) is not None or _as_iota(node):
            self._costs[node] = 1
        elif _is_recomputable(node) and (cost := sum(self._cost(x, node) for x in node.inputs)) < _MOST_RECOMPUTED:
            self._costs[node] = cost + 1
        if node not in self._scores:
            if not self._scores.isdisjoint(node.inputs):
                self._new[node] = self._fused_user(node)
        elif isinstance(node.op, Softmax):
            self._log_sum_exps[node] = self._log_sum_exp(node.op, *node.inputs)

    def _cost(self, operand: Node, user: Node) -> int:
        """A tensor of the scores' size may read a smaller or a materialised one for nothing."""
        is_read = fills_tiles(user.shape) and not (fills_tiles(operand.shape) and _is_recomputable(operand))
        return self._costs.get(operand, 0 if is_read else _MOST_RECOMPUTED)

    def _log_sum_exp(self, op: Softmax, logits: Node) -> list[Node]:
        """Returns one term where the logits are of the scores' own size, and otherwise two, each stored densely."""
        terms = 2 if _may_be_huge(logits, self._ranges) else 1
        stored = self._statistics(LogSumExp(op.axis, op.safe, terms), logits)
        return [narrow(stored, op.axis - 1, i, 1) for i in range(terms)]

    def _statistics(self, op: LogSumExp, logits: Node) -> Node:
        kind = Summary if op.terms == 1 else SplitLogSumExp
        terms = apply(
            kind(Fn.ADD, op.axis, softmax=True, safe=op.safe, logits=self._numbers[logits]), self._copy(logits)
        )
        if op.terms == 1:
            return reshaped(apply(Hint(stored=True), terms), *terms.shape[:-1], 1, terms.shape[-1])
        return apply(Hint(stored=True), transposed(terms))

    def _fused_user(self, node: Node) -> Node:
        if isinstance(node.op, LogSumExp):
            return self._statistics(node.op, *node.inputs)
        if isinstance(node.op, Reduce):
            return apply(Summary(node.op.fn, node.op.axis, softmax=False), self._copy(node.inputs[0]))
        a, b = node.inputs
        if b in self._scores:
            return transposed(apply(Attend(softmax=False), transposed(self._copy(b)), transposed(self._new[a])))
        if not (steps := _from_softmax(a, self._scores, self._target)):
            return apply(Attend(softmax=False), self._copy(a), self._new[b])
        softmax, (logits,) = steps[0].op, steps[0].inputs
        assert isinstance(softmax, Softmax)
        op = Attend(softmax=True, safe=softmax.safe, logits=self._numbers[logits])
        return apply(op, self._copy(logits), self._new[b], *self._factor(steps))

    def _factor(self, steps: list[Node]) -> list[Node]:
        """Returns what the steps after a softmax make of a weight of 1, unless they only round it."""
        factor = ones = filled(np.ones((), dtypes.float32), steps[0].shape)
        for before, step in pairwise(steps):
            if not isinstance(step.op, Cast):
                operands = (cast(factor, x.dtype) if x is before else self._operand(x) for x in step.inputs)
                factor = apply(step.op, *operands)
        return [] if factor is ones else [cast(factor, dtypes.float32)]

    def _copy(self, root: Node) -> Node:
        def region_inputs(node: Node) -> list[Node]:
            return [] if isinstance(node.op, MatMul) else [x for x in node.inputs if x in self._scores]

        copies: dict[Node, Node] = {}
        for node in post_order([root], region_inputs):
            if isinstance(node.op, MatMul):
                copies[node] = replace(self._new[node], op=Scores(next(self._copies[node])))
                continue
            inputs = tuple(copies.get(x) or self._operand(x) for x in node.inputs)
            if isinstance(node.op, Softmax):
                terms = (broadcast(transposed(x), node.shape) for x in self._log_sum_exps[node])
                copies[node] = call(Fn.EXP, reduce(partial(call, Fn.SUB), terms, *inputs))
            else:
                copies[node] = replace(node, inputs=inputs)
        return copies[root]

    def _operand(self, node: Node) -> Node:
        """What a region reads from outside. A mask of very many steps would not fit in the kernel, and is stored."""
        if node not in self._materialized:
            steps = post_order([node], lambda x: x.inputs if isinstance(x.op, Elementwise | Cast) else ())
            costly = fills_tiles(node.shape) and len(steps) > _MOST_FUSED
            self._materialized[node] = apply(Hint(stored=True), self._new[node]) if costly else None
        return self._materialized[node] or self._recomputed(node)

    def _recomputed(self, node: Node) -> Node:
        """Copies a cheap node as a tree, because the positions of the queries and of the keys may be one node."""
        if node in self._costs and node.inputs:
            return replace(node, inputs=tuple(map(self._recomputed, node.inputs)))
        return _as_iota(node) or self._new[node]


def _as_iota(node: Node) -> Node | None:
    """Turns a constant that counts in equal steps back into the positions that it was folded from."""
    if not isinstance(node.op, Constant) or node.dtype not in (dtypes.int32, dtypes.int64):
        return None
    values = node.op.array.reshape(-1).astype(np.int64)
    if len(values) < 2 or len(values) not in node.shape or np.ptp(steps := np.diff(values)):
        return None
    return cast(reshaped(apply(Iota(int(values[0]), int(steps[0]), len(values))), *node.shape), node.dtype)
