"""Routing: turns each edge between two devices into hops over links."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.compiler.ir.builders import zeros
from tandem.compiler.ir.control import Loop, ReadSize, RegionOp
from tandem.compiler.ir.graph import Graph, Node, topological
from tandem.compiler.ir.primitives import Broadcast, Constant, Identity, Permute, Reshape
from tandem.compiler.ir.unbacked import Unbacked, only_unbacked
from tandem.compiler.sharding.grid import Grid
from tandem.compiler.sharding.placed import Ranks


@dataclass(frozen=True)
class Hop(Identity):
    """A copy of a tensor from a neighbouring device."""

    link: int
    """The tensor arrives by this link."""


class Routes:
    """Builds a graph in which only hops join two devices. A device may use any tensor that passes through it."""

    def __init__(self, graph: Graph, ends: Sequence[int], ranks: Ranks, grid: Grid) -> None:
        """`ends` are the ranks on which the outputs are wanted."""
        self._ranks, self._grid, self._effects = ranks, grid, list[Node]()
        self._fetched: dict[tuple[Node, int], Node] = {}
        self._size_scalars: dict[Unbacked, dict[int, Node]] = defaultdict(dict)
        new: dict[Node, Node] = {}
        for node in graph.nodes:
            new[node] = self._routed(node, [new[x] for x in node.inputs])
        outputs = [self._fetch(new[x], rank) for x, rank in zip(graph.outputs, ends, strict=True)]
        self.graph = Graph.region(graph.inputs, outputs, self._effects)

    def _routed(self, node: Node, inputs: Sequence[Node]) -> Node:
        ranks, op = self._ranks, node.op
        if inputs and isinstance(inputs[0].op, RegionOp):
            ranks[routed := replace(node, inputs=tuple(inputs))] = ranks[node]
            return routed
        operand_ranks = [ranks[node]] * len(inputs)
        if isinstance(op, RegionOp):
            operand_ranks = [ranks[x] for x in (*op.regions[0].inputs[: op.selectors], *op.regions[0].inputs)]
            ends = [ranks[x] for x in op.regions[0].outputs] if not isinstance(op, Loop) else operand_ranks
            op = op.map_regions(lambda x: Routes(x, ends[: len(x.outputs)], ranks, self._grid).graph)
            for rank in dict.fromkeys(operand_ranks):
                self._fetch_sizes(node, rank)
        fetched = tuple(self._fetch(x, rank) for x, rank in zip(inputs, operand_ranks, strict=True))
        return self._added(replace(node, op=op, inputs=fetched) if inputs or op is not node.op else node, ranks[node])

    def _added(self, node: Node, rank: int) -> Node:
        self._ranks[node] = rank
        self._fetch_sizes(node, rank)
        if isinstance(node.op, ReadSize):
            self._size_scalars[node.op.symbol][rank] = node.inputs[0]
        if node.op.has_effect:
            self._effects.append(node)
        return node

    def _fetch_sizes(self, node: Node, rank: int) -> None:
        """Brings to a rank the data-dependent sizes that a node needs and that were read on another rank."""
        for size in only_unbacked(node.dims):
            if (scalars := self._size_scalars.get(size)) and rank not in scalars:
                self._added(
                    self._ranks.apply(rank, ReadSize(size), self._fetch(next(iter(scalars.values())), rank)), rank
                )

    def _fetch(self, node: Node, rank: int) -> Node:
        """Returns a node's value on a rank. Views and constants are rebuilt there, instead of being sent."""
        ranks = self._ranks
        if ranks[node] == rank:
            return node
        if (node, rank) not in self._fetched:
            if 0 in node.shape:
                ranks |= dict.fromkeys(topological([there := zeros(node.shape, node.dtype)]), rank)
            elif isinstance(node.op, Broadcast | Permute | Reshape | Constant):
                there = replace(node, inputs=tuple(self._fetch(x, rank) for x in node.inputs))
            else:
                link = self._grid.last_link(ranks[node], rank)
                there = replace(node, op=Hop(link), inputs=(self._fetch(node, self._grid.neighbour(rank, link)),))
            self._fetched[node, rank] = self._added(there, rank)
        return self._fetched[node, rank]
