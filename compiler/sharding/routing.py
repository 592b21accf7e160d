"""Turns each edge between two devices into hops over links."""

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
    link: int
    """The one that it arrives by."""


class Routes:
    """A graph in which only hops join two devices. A tensor that passes through a device is there for it to use."""

    def __init__(self, graph: Graph, ends: Sequence[int], ranks: Ranks, grid: Grid) -> None:
        """`ends` are the ranks on which the outputs are wanted."""
        self._ranks, self._grid, self._effects = ranks, grid, list[Node]()
        self._fetched: dict[tuple[Node, int], Node] = {}
        self._words: dict[Unbacked, dict[int, Node]] = defaultdict(dict)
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
        places = [ranks[node]] * len(inputs)
        if isinstance(op, RegionOp):
            places = [ranks[x] for x in (*op.regions[0].inputs[: op.steering], *op.regions[0].inputs)]
            ends = [ranks[x] for x in op.regions[0].outputs] if not isinstance(op, Loop) else places
            op = op.map_regions(lambda x: Routes(x, ends[: len(x.outputs)], ranks, self._grid).graph)
            for rank in dict.fromkeys(places):
                self._measure(node, rank)
        fetched = tuple(self._fetch(x, rank) for x, rank in zip(inputs, places, strict=True))
        return self._added(replace(node, op=op, inputs=fetched) if inputs or op is not node.op else node, ranks[node])

    def _added(self, node: Node, rank: int) -> Node:
        self._ranks[node] = rank
        self._measure(node, rank)
        if isinstance(node.op, ReadSize):
            self._words[node.op.symbol][rank] = node.inputs[0]
        if node.op.has_effect:
            self._effects.append(node)
        return node

    def _measure(self, node: Node, rank: int) -> None:
        """Brings the sizes that it needs, and that were measured elsewhere."""
        for size in only_unbacked(node.dims):
            if (words := self._words.get(size)) and rank not in words:
                self._added(
                    self._ranks.apply(rank, ReadSize(size), self._fetch(next(iter(words.values())), rank)), rank
                )

    def _fetch(self, node: Node, rank: int) -> Node:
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
