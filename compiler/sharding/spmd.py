"""Gives each member of one axis of the mesh its part of every node, and moves what does not lie as it is needed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tandem.compiler.ir.builders import call, cast, reshaped, zeros
from tandem.compiler.ir.control import Infeed, Loop, Match, Outfeed, ReadSize, RegionOp, Result
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, layer, topological
from tandem.compiler.ir.primitives import Broadcast, Concat, Gather, Iota, Scatter, Slice, replace_axis
from tandem.compiler.ir.symbolic import Size, vmin
from tandem.compiler.sharding.placed import Placed, Ranks
from tandem.compiler.sharding.placements import AllReduce, Partial, Placement, Split
from tandem.compiler.sharding.propagation import Propagation
from tandem.compiler.sharding.rules import Strategy, local_op, split_table
from tandem.compiler.sharding.tilings import Tiles, Tiling, refined


def expand(placed: Placed, chosen: Propagation, stride: int, state: Mapping[int, int]) -> Placed:
    """The members lie `stride` ranks apart. With 0 they are micro-batches, which share what is not split.

    `state` gives the input that each of some outputs replaces, and whose tiling it therefore takes.
    """
    expansion, inputs = _Expansion(placed.ranks, chosen, stride), placed.input_pieces
    wanted: list[tuple[Split | None, int]] = []
    for i, pieces in enumerate(placed.output_pieces):
        for split in map(chosen.split, inputs[state[i]] if i in state else pieces):
            wanted.append((split, expansion.count(split) if split or i in state else 1))
    given = [(split := chosen.split(x), expansion.count(split)) for x in placed.graph.inputs]

    def tilings(old: Sequence[Tiling], new: Sequence[tuple[Split | None, int]]) -> list[Tiling]:
        pieces = iter(new)

        def finer(rank: int) -> Tiling:
            split, count = next(pieces)
            return Tiles(split, tuple(rank + i * stride for i in range(count))) if count > 1 else rank

        return [refined(tiling, finer) for tiling in old]

    graph = expansion.graph(placed.graph, wanted)
    return Placed(graph, expansion.ranks, tilings(placed.inputs, given), tilings(placed.outputs, wanted))


class _Expansion:
    def __init__(self, old: Ranks, chosen: Propagation, stride: int) -> None:
        self.ranks, self._old, self._chosen, self._stride = Ranks(), old, chosen, stride
        self.copies = chosen.members if stride else 1
        """Of a node that is not split."""
        self._made: dict[Node, list[Node]] = {}
        self._moved: dict[tuple[Node, Placement], list[Node]] = {}

    def count(self, spread: Placement) -> int:
        return self._chosen.members if spread else self.copies

    def graph(self, graph: Graph, wanted: Sequence[tuple[Placement, int]]) -> Graph:
        """`wanted` says how each output is to lie, and how many of its pieces are needed."""
        for node in (*graph.inputs, *graph.nodes):
            if node not in self._made:
                with layer(node.layer):
                    self._made[node] = self._make(node)
        inputs, effects = ([x for node in nodes for x in self._made[node]] for nodes in (graph.inputs, graph.effects))
        outputs = (self._as(node, spread)[:count] for node, (spread, count) in zip(graph.outputs, wanted, strict=True))
        return Graph.region(inputs, (x for pieces in outputs for x in pieces), effects)

    def _rank(self, node: Node, member: int) -> int:
        return self._old[node] + member * self._stride

    def _make(self, node: Node) -> list[Node]:
        way = self._chosen.ways.get(node)
        match node.op:
            case RegionOp():
                return [self._flow(node, node.op)]
            case Result(index):
                return self._results(node, index)
            case Infeed() | Outfeed():  # Only the first member has a host.
                return [self.ranks.apply(self._old[node], node.op, *(self._as(x, None)[0] for x in node.inputs))]
            case ReadSize():
                words = self._agreed(*node.inputs)
                return [self.ranks.apply(self._rank(node, member), node.op, x) for member, x in enumerate(words)]
        way = way or Strategy(None, (None,) * len(node.inputs))
        operands = [self._as(x, spread) for x, spread in zip(node.inputs, way.operands, strict=False)]
        made = []
        for member in range(self.count(way.result)):
            op, inputs, rank = local_op(node, way, member), [x[member] for x in operands], self._rank(node, member)
            if (split := split_table(op, way)) and isinstance(op, Gather | Scatter):
                made.append(_in_share(op, inputs, split, member))
                self.ranks |= dict.fromkeys(topological(made[-1:], self.ranks), rank)
            else:
                made.append(self.ranks.apply(rank, op, *inputs))
        return made

    def _flow(self, node: Node, op: RegionOp) -> Node:
        """It stays one node, whose operands lie on all the members."""
        wanted = [(spread, self.count(spread)) for spread in self._spreads_of_results(op)]
        chosen, pairs = self._chosen, zip(node.inputs[op.steering :], op.regions[0].inputs, strict=True)
        operands = [
            x for operand, own in pairs for x in self._as(operand, chosen.split(own))[: self.count(chosen.spread(own))]
        ]
        if isinstance(op, Loop | Match):
            operands[: self.copies] = self._agreed(node.inputs[0])

        def expanded(region: Graph) -> Graph:
            graph = self.graph(region, wanted)
            words = self._agreed(region.outputs[0]) if isinstance(op, Loop) else []
            return replace(graph, outputs=(*words, *graph.outputs[len(words) :]))

        op = op.map_regions(expanded)
        self.ranks[flow := replace(node, op=op, inputs=(*operands[: op.steering], *operands))] = self._old[node]
        return flow

    def _agreed(self, word: Node) -> list[Node]:
        """All members must take the same way, so where they could differ they follow the first."""
        words = self._as(word, None)[: self.copies]
        return words[:1] * self.copies if word in self._chosen.inexact else words

    def _spreads_of_results(self, op: RegionOp) -> list[Placement]:
        if isinstance(op, Loop):
            return list(map(self._chosen.spread, op.body.inputs[: op.carried]))
        return list(map(self._chosen.split, op.regions[0].outputs))

    def _results(self, node: Node, index: int) -> list[Node]:
        (source,), (maker,) = node.inputs, self._made[node.inputs[0]]
        had, kinds = None, [node.op]
        if isinstance(source.op, RegionOp) and isinstance(maker.op, RegionOp):
            *earlier, had = self._spreads_of_results(source.op)[: index + 1]
            first, outputs = sum(map(self.count, earlier)), maker.op.regions[0].outputs
            kinds = [Result(i, outputs[i].type) for i in range(first, first + self.count(had))]
        pieces = [self.ranks.apply(self._rank(node, member), kind, maker) for member, kind in enumerate(kinds)]
        return self._converted(node, pieces, had, self._chosen.spread(node))

    def _as(self, node: Node, spread: Placement) -> list[Node]:
        """For each member."""
        if (node, spread) not in self._moved:
            with layer(node.layer):
                pieces = self._converted(node, self._made[node], self._chosen.spread(node), spread)
            self._moved[node, spread] = pieces * (self._chosen.members // len(pieces))
        return self._moved[node, spread]

    def _converted(self, node: Node, pieces: list[Node], had: Placement, wanted: Placement) -> list[Node]:
        ranks, members = self.ranks, [self._rank(node, i) for i in range(self.count(wanted))]
        match had, wanted:
            case _ if had == wanted:
                return pieces
            case None, Split() as split:
                return [ranks.share(pieces[i % len(pieces)], split, i) for i in range(len(members))]
            case Partial(fn), None:  # An all-reduce.
                return [ranks.apply(rank, AllReduce(fn), *pieces) for rank in members]
            case Partial(fn), Split() as split:  # A reduce-scatter.
                shares = ([ranks.share(x, split, i) for x in pieces] for i in range(len(members)))
                return [ranks.apply(rank, AllReduce(fn), *parts) for rank, parts in zip(members, shares, strict=True)]
            case Split() as split, None:  # An all-gather.
                return [ranks.joined(rank, pieces, split, node.shape) for rank in members]
        return self._converted(node, self._converted(node, pieces, had, None), None, wanted)


def _in_share(op: Gather | Scatter, operands: Sequence[Node], split: Split, member: int) -> Node:
    """A lookup or an addition in one member's share of a table. An index outside the share reads and adds zero."""
    table, indices, *values = operands
    start, share = split.start(member), split.share(member)

    def number(size: Size) -> Node:
        return apply(Broadcast(indices.shape), cast(reshaped(apply(Iota(size, 0, 1))), indices.dtype))

    def masked(x: Node) -> Node:
        mask = reshaped(inside, *inside.shape, *[1] * (len(table.shape) - op.axis - 1))
        return call(Fn.SELECT, apply(Broadcast(x.shape), mask), x, 0)

    checked = apply(Gather(0, op.site), zeros((split.period,), indices.dtype), indices)
    wrapped = call(Fn.ADD, indices, call(Fn.SELECT, call(Fn.LT, indices, 0), number(split.period), 0))
    rows = call(Fn.SUB, call(Fn.ADD, wrapped, checked), number(start))
    inside = call(Fn.AND, call(Fn.LT, -1, rows), call(Fn.LT, rows, number(share)))
    rows = call(Fn.SELECT, inside, rows, 0)
    if vmin(share) < 1:
        table = apply(Concat(op.axis), table, zeros(replace_axis(table.shape, op.axis, 1), table.dtype))
    if isinstance(op, Gather):
        return masked(apply(op, table, rows))
    return apply(Slice(op.axis, 0, 1, share), apply(op, table, rows, masked(*values)))
