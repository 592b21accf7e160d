"""SPMD partitioning along one mesh axis: gives each rank its part of every node, and inserts the collectives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tandem.compiler.ir.builders import call, cast, reshaped, zeros
from tandem.compiler.ir.composite import MultiComposite
from tandem.compiler.ir.control import Infeed, Loop, Match, Outfeed, ReadSize, RegionOp, Result, results_of
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, layer, topological
from tandem.compiler.ir.primitives import Broadcast, Concat, Gather, Iota, Scatter, Slice, replace_axis
from tandem.compiler.ir.symbolic import Size, vmin
from tandem.compiler.sharding.placed import Placed, Ranks
from tandem.compiler.sharding.placements import AllReduce, Partial, Placement, Split
from tandem.compiler.sharding.propagation import Propagation
from tandem.compiler.sharding.rules import Strategy, local_op, split_table
from tandem.compiler.sharding.tilings import Tiles, Tiling, refined


def spmd_partition(placed: Placed, propagation: Propagation, stride: int, state: Mapping[int, int]) -> Placed:
    """Partitions a placed graph along one mesh axis, whose devices lie `stride` ranks apart.

    A stride of 0 makes micro-batches, which share one copy of whatever is not sharded. `state` maps each output that is
    the new value of an input to that input, whose tiling it takes.
    """
    partitioner, inputs = _Partitioner(placed.ranks, propagation, stride), placed.input_pieces
    wanted: list[tuple[Split | None, int]] = []
    for i, pieces in enumerate(placed.output_pieces):
        for split in map(propagation.split, inputs[state[i]] if i in state else pieces):
            wanted.append((split, partitioner.count(split) if split or i in state else 1))
    given = [(split := propagation.split(x), partitioner.count(split)) for x in placed.graph.inputs]

    def tilings(old: Sequence[Tiling], new: Sequence[tuple[Split | None, int]]) -> list[Tiling]:
        pieces = iter(new)

        def finer(rank: int) -> Tiling:
            split, count = next(pieces)
            return Tiles(split, tuple(rank + i * stride for i in range(count))) if count > 1 else rank

        return [refined(tiling, finer) for tiling in old]

    graph = partitioner.graph(placed.graph, wanted)
    return Placed(graph, partitioner.ranks, tilings(placed.inputs, given), tilings(placed.outputs, wanted))


class _Partitioner:
    def __init__(self, old: Ranks, propagation: Propagation, stride: int) -> None:
        self.ranks, self._old, self._propagation, self._stride = Ranks(), old, propagation, stride
        self.copies = propagation.shard_count if stride else 1
        """A replicated node has this many copies."""
        self._made: dict[Node, list[Node]] = {}
        self._reshards: dict[tuple[Node, Placement], list[Node]] = {}

    def count(self, placement: Placement) -> int:
        return self._propagation.shard_count if placement else self.copies

    def graph(self, graph: Graph, wanted: Sequence[tuple[Placement, int]]) -> Graph:
        """Partitions a graph. `wanted` gives each output's placement, and how many of its pieces are needed."""
        for node in (*graph.inputs, *graph.nodes):
            if node not in self._made:
                with layer(node.layer):
                    self._made[node] = self._make(node)
        inputs, effects = ([x for node in nodes for x in self._made[node]] for nodes in (graph.inputs, graph.effects))
        outputs = (
            self._resharded(node, placement)[:count]
            for node, (placement, count) in zip(graph.outputs, wanted, strict=True)
        )
        return Graph.region(inputs, (x for pieces in outputs for x in pieces), effects)

    def _rank(self, node: Node, shard: int) -> int:
        return self._old[node] + shard * self._stride

    def _make(self, node: Node) -> list[Node]:
        strategy = self._propagation.strategies.get(node)
        match node.op:
            case RegionOp():
                return [self._region_op(node, node.op)]
            case Result(index) if isinstance(node.inputs[0].op, MultiComposite):
                return self._composite_results(node, index)
            case Result(index):
                return self._results(node, index)
            case Infeed() | Outfeed():  # Only the first rank has a host.
                return [self.ranks.apply(self._old[node], node.op, *(self._resharded(x, None)[0] for x in node.inputs))]
            case ReadSize():
                predicates = self._uniform(*node.inputs)
                return [self.ranks.apply(self._rank(node, shard), node.op, x) for shard, x in enumerate(predicates)]
        strategy = strategy or Strategy(None, (None,) * len(node.inputs))
        operands = [self._resharded(x, placement) for x, placement in zip(node.inputs, strategy.operands, strict=False)]
        made = []
        for shard in range(self.count(strategy.result)):
            op, inputs, rank = local_op(node, strategy, shard), [x[shard] for x in operands], self._rank(node, shard)
            if (split := split_table(op, strategy)) and isinstance(op, Gather | Scatter):
                made.append(_sharded_lookup(op, inputs, split, shard))
                self.ranks |= dict.fromkeys(topological(made[-1:], self.ranks), rank)
            else:
                made.append(self.ranks.apply(rank, op, *inputs))
        return made

    def _region_op(self, node: Node, op: RegionOp) -> Node:
        """Partitions a loop or a branch. It stays one node, whose operands lie on all the ranks."""
        wanted = [(placement, self.count(placement)) for placement in self._result_placements(op)]
        propagation, pairs = self._propagation, zip(node.inputs[op.selectors :], op.regions[0].inputs, strict=True)
        operands = [
            x
            for operand, own in pairs
            for x in self._resharded(operand, propagation.split(own))[: self.count(propagation.placement(own))]
        ]
        if isinstance(op, Loop | Match):
            operands[: self.copies] = self._uniform(node.inputs[0])

        def partitioned(region: Graph) -> Graph:
            graph = self.graph(region, wanted)
            predicates = self._uniform(region.outputs[0]) if isinstance(op, Loop) else []
            return replace(graph, outputs=(*predicates, *graph.outputs[len(predicates) :]))

        op = op.map_regions(partitioned)
        self.ranks[region_op := replace(node, op=op, inputs=(*operands[: op.selectors], *operands))] = self._old[node]
        return region_op

    def _uniform(self, predicate: Node) -> list[Node]:
        """Returns a scalar on which all ranks agree. If rounding could make them differ, they follow the first."""
        predicates = self._resharded(predicate, None)[: self.copies]
        return predicates[:1] * self.copies if predicate in self._propagation.inexact else predicates

    def _result_placements(self, op: RegionOp) -> list[Placement]:
        if isinstance(op, Loop):
            return list(map(self._propagation.placement, op.body.inputs[: op.carried]))
        return list(map(self._propagation.split, op.regions[0].outputs))

    def _composite_results(self, node: Node, index: int) -> list[Node]:
        """Each result of a composite is sharded as the composite's own node is."""
        (source,) = node.inputs
        pieces = [results_of(x)[index] for x in self._made[source]]
        self.ranks |= {x: self.ranks[x.inputs[0]] for x in pieces}
        return self._reshard(node, pieces, self._propagation.placement(source), self._propagation.placement(node))

    def _results(self, node: Node, index: int) -> list[Node]:
        (source,), (producer,) = node.inputs, self._made[node.inputs[0]]
        current, ops = None, [node.op]
        if isinstance(source.op, RegionOp) and isinstance(producer.op, RegionOp):
            *earlier, current = self._result_placements(source.op)[: index + 1]
            first, outputs = sum(map(self.count, earlier)), producer.op.regions[0].outputs
            ops = [Result(i, outputs[i].type) for i in range(first, first + self.count(current))]
        pieces = [self.ranks.apply(self._rank(node, shard), op, producer) for shard, op in enumerate(ops)]
        return self._reshard(node, pieces, current, self._propagation.placement(node))

    def _resharded(self, node: Node, placement: Placement) -> list[Node]:
        """Returns each rank's piece of a node under a placement, inserting a collective if it has another."""
        if (node, placement) not in self._reshards:
            with layer(node.layer):
                pieces = self._reshard(node, self._made[node], self._propagation.placement(node), placement)
            self._reshards[node, placement] = pieces * (self._propagation.shard_count // len(pieces))
        return self._reshards[node, placement]

    def _reshard(self, node: Node, pieces: list[Node], current: Placement, wanted: Placement) -> list[Node]:
        ranks, targets = self.ranks, [self._rank(node, i) for i in range(self.count(wanted))]
        match current, wanted:
            case _ if current == wanted:
                return pieces
            case None, Split() as split:
                return [ranks.slice_shard(pieces[i % len(pieces)], split, i) for i in range(len(targets))]
            case Partial(fn), None:  # An all-reduce.
                return [ranks.apply(rank, AllReduce(fn), *pieces) for rank in targets]
            case Partial(fn), Split() as split:  # A reduce-scatter.
                shards = ([ranks.slice_shard(x, split, i) for x in pieces] for i in range(len(targets)))
                return [ranks.apply(rank, AllReduce(fn), *parts) for rank, parts in zip(targets, shards, strict=True)]
            case Split() as split, None:  # An all-gather.
                return [ranks.all_gather(rank, pieces, split, node.shape) for rank in targets]
        return self._reshard(node, self._reshard(node, pieces, current, None), None, wanted)


def _sharded_lookup(op: Gather | Scatter, operands: Sequence[Node], split: Split, shard: int) -> Node:
    """Gathers from, or adds into, one shard of a table. An index outside the shard reads or adds zero."""
    table, indices, *values = operands
    start, length = split.start(shard), split.length(shard)

    def number(size: Size) -> Node:
        return apply(Broadcast(indices.shape), cast(reshaped(apply(Iota(size, 0, 1))), indices.dtype))

    def masked(x: Node) -> Node:
        mask = reshaped(inside, *inside.shape, *[1] * (len(table.shape) - op.axis - 1))
        return call(Fn.SELECT, apply(Broadcast(x.shape), mask), x, 0)

    checked = apply(Gather(0, op.site), zeros((split.period,), indices.dtype), indices)
    wrapped = call(Fn.ADD, indices, call(Fn.SELECT, call(Fn.LT, indices, 0), number(split.period), 0))
    rows = call(Fn.SUB, call(Fn.ADD, wrapped, checked), number(start))
    inside = call(Fn.AND, call(Fn.LT, -1, rows), call(Fn.LT, rows, number(length)))
    rows = call(Fn.SELECT, inside, rows, 0)
    if vmin(length) < 1:
        table = apply(Concat(op.axis), table, zeros(replace_axis(table.shape, op.axis, 1), table.dtype))
    if isinstance(op, Gather):
        return masked(apply(op, table, rows))
    return apply(Slice(op.axis, 0, 1, length), apply(op, table, rows, masked(*values)))
