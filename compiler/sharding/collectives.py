"""Lowers all-reduces to ring steps, and chooses the precision in which tensors cross links."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import RegionOp
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, layer
from tandem.compiler.ir.primitives import Cast, Elementwise, View
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.sharding.costs import MESSAGE_BYTES, elements
from tandem.compiler.sharding.placed import Ranks
from tandem.compiler.sharding.placements import AllGather, AllReduce, Split


def lower_collectives(graph: Graph, ranks: Ranks, precision: DType) -> Graph:
    """Replaces each all-reduce by ring steps, and compresses what is sent.

    All-gathered tensors that only matmuls read travel in the compute precision. Large all-reduces do too, if that
    precision has float32's range.
    """
    rings, new = _Rings(ranks, dtypes.bfloat16 if precision in dtypes.FLOAT8 else precision), dict[Node, Node]()
    all_reduces: dict[tuple[object, ...], list[Node]] = defaultdict(list)
    exact = set(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.op, AllReduce):
            all_reduces[node.op, node.inputs].append(node)
        if not rounds_operands(node) and (node in exact or not isinstance(node.op, View)):
            exact.update(node.inputs)
    for node in graph.nodes:
        if node in new:
            continue
        inputs = [new[x] for x in node.inputs]
        with layer(node.layer):
            match node.op:
                case AllReduce(fn):
                    group = all_reduces[node.op, node.inputs]
                    new |= zip(group, rings.all_reduce(fn, inputs, [ranks[x] for x in group]), strict=True)
                    continue
                case AllGather() if node not in exact:
                    inputs = [rings.widened(rings.narrowed(x), ranks[node], x.dtype) for x in inputs]
        op = (
            node.op.map_regions(lambda x: lower_collectives(x, ranks, precision))
            if isinstance(node.op, RegionOp)
            else node.op
        )
        new[node] = replace(node, op=op, inputs=tuple(inputs)) if inputs or op is not node.op else node
        ranks[new[node]] = ranks[node]
    return graph.renewed(new)


class _Rings:
    def __init__(self, ranks: Ranks, precision: DType) -> None:
        self._ranks, self._precision = ranks, precision
        self._narrow: dict[Node, Node] = {}

    def narrowed(self, x: Node) -> Node:
        if x.dtype != dtypes.float32 or self._precision == dtypes.float32:
            return x
        if x not in self._narrow:
            self._narrow[x] = self._ranks.apply(self._ranks[x], Cast(self._precision), x)
        return self._narrow[x]

    def widened(self, x: Node, rank: int, dtype: DType) -> Node:
        return x if x.dtype == dtype else self._ranks.apply(rank, Cast(dtype), x)

    def all_reduce(self, fn: Fn, parts: Sequence[Node], receivers: Sequence[int]) -> list[Node]:
        """Returns the result on each receiver, bit for bit the same.

        A large one is a reduce-scatter and an all-gather.
        """
        ranks, shape, dtype = self._ranks, parts[0].shape, parts[0].dtype
        large = fn is Fn.ADD and elements(parts[0]) >= MESSAGE_BYTES
        narrows = large and len(shape) > 1 and self._precision == dtypes.bfloat16
        axis = next((i for i, size in enumerate(shape) if vmax(size) >= 4 * len(parts)), 0)
        if len(receivers) == 1 or not large or not (split := Split.of(shape, axis, len(parts))):
            return [self._ring_reduce(fn, parts, receivers[0], narrows)] * len(receivers)
        shards = ([ranks.slice_shard(x, split, i) for x in parts] for i in range(len(parts)))
        sums = [self._ring_reduce(fn, x, ranks[owner], narrows) for x, owner in zip(shards, parts, strict=True)]
        sums = list(map(self.narrowed, sums)) if narrows else sums
        return [
            ranks.all_gather(rank, [self.widened(x, rank, dtype) for x in sums], split, shape) for rank in receivers
        ]

    def _ring_reduce(self, fn: Fn, parts: Sequence[Node], end: int, narrows: bool) -> Node:
        """Reduces around the ring: each rank adds its part to the running total, and rank `end` adds last."""
        ranks = self._ranks
        first = 1 + max((i for i, x in enumerate(parts) if ranks[x] == end), default=-1)
        total, *others = *parts[first:], *parts[:first]
        for part in others:
            if narrows and ranks[total] != ranks[part]:
                total = self.widened(self.narrowed(total), ranks[part], part.dtype)
            total = ranks.apply(ranks[part], Elementwise(fn), total, part)
        return total
