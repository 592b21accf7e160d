"""A graph whose nodes each have a device. An edge may join any two, so it is still one graph with one meaning."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tandem.compiler.ir.control import RegionOp
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Primitive, Reshape, Shape, Slice
from tandem.compiler.sharding.placements import AllGather, Split
from tandem.compiler.sharding.tilings import Tiling, ranks_of


class Ranks(dict[Node, int]):
    """The rank of each node. A loop or a branch runs on every device that has one of its regions' inputs."""

    def apply(self, rank: int, op: Primitive, *inputs: Node) -> Node:
        self[node := apply(op, *inputs)] = rank
        return node

    def reshaped(self, x: Node, shape: Shape) -> Node:
        return x if x.shape == shape else self.apply(self[x], Reshape(shape), x)

    def slice_shard(self, x: Node, split: Split, shard: int) -> Node:
        start, length = split.start(shard), split.length(shard)
        if split.outer == 1:
            return self.apply(self[x], Slice(split.axis, start, 1, length), x)
        unfolded = self.reshaped(x, split.unfolded(x.shape, split.period))
        sliced = self.apply(self[x], Slice(split.axis + 1, start, 1, length), unfolded)
        return self.reshaped(sliced, split.local(x.shape, shard))

    def all_gather(self, rank: int, shards: Sequence[Node], split: Split, shape: Shape) -> Node:
        if split.outer == 1:
            return self.apply(rank, AllGather(split.axis, split.period), *shards)
        unfolded = (self.reshaped(x, split.unfolded(shape, split.length(i))) for i, x in enumerate(shards))
        return self.reshaped(self.apply(rank, AllGather(split.axis + 1, split.period), *unfolded), shape)


@dataclass(frozen=True)
class Placed:
    """A graph with a rank for each node. Its inputs and outputs are the shards of the whole program's."""

    graph: Graph
    ranks: Ranks
    inputs: Sequence[Tiling]
    outputs: Sequence[Tiling]

    @property
    def input_pieces(self) -> list[list[Node]]:
        return _grouped(self.graph.inputs, self.inputs)

    @property
    def output_pieces(self) -> list[list[Node]]:
        return _grouped(self.graph.outputs, self.outputs)


def _grouped(pieces: Sequence[Node], tilings: Sequence[Tiling]) -> list[list[Node]]:
    rest = iter(pieces)
    return [list(islice(rest, len(ranks_of(tiling)))) for tiling in tilings]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Yields a graph's nodes and those of its regions, each after its operands (except loop-carried values)."""
    for node in dict.fromkeys([*graph.inputs, *graph.nodes]):
        yield from inside(node)
        yield node


def inside(node: Node) -> Iterable[Node]:
    """Returns all nodes in a node's regions."""
    regions = node.op.regions if isinstance(node.op, RegionOp) else ()
    return dict.fromkeys(inner for region in regions for inner in all_nodes(region))
