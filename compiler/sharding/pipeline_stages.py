"""Pipeline parallelism: cuts a model's layers into stages of equal work, with their gradients and optimizer state."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace

from tandem.compiler.composites.convolution import Convolution, ConvTranspose
from tandem.compiler.ir.control import Infeed, Outfeed, RegionOp, Result
from tandem.compiler.ir.graph import Graph, Node, post_order
from tandem.compiler.ir.primitives import MultiResult, Permute
from tandem.compiler.sharding.costs import CONTRACTIONS, elements, time_of
from tandem.compiler.sharding.placed import Placed, Ranks, all_nodes, inside
from tandem.compiler.sharding.roles import underlying, weight_slot
from tandem.compiler.sharding.tilings import Tiles, Tiling


def on_one_device(graph: Graph) -> Placed:
    return Placed(graph, Ranks(dict.fromkeys(all_nodes(graph), 0)), [0] * len(graph.inputs), [0] * len(graph.outputs))


def assign_stages(
    graph: Graph, activations: Container[Node], count: int, stride: int, state: Mapping[int, int]
) -> Placed:
    """Places each node in a stage. What needs no weights or no data, such as a mask, is recomputed by each stage."""
    stages = _Stages(graph, activations, count).of
    for node in graph.nodes:
        if isinstance(node.op, Result):
            stages[node] = stages[node.inputs[0]]
        elif isinstance(node.op, MultiResult):
            uses_host = any(
                isinstance(x.op, Infeed | Outfeed) for x in (node, *inside(node))
            )  # One device has the host.
            stages[node] = 0 if uses_host else stages.get(node, 0)
    firsts: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        for source in node.inputs:
            firsts[source] = min(firsts.get(source, count), stages.get(node, firsts.get(node, count)))
    stages |= {graph.inputs[i]: firsts.get(graph.inputs[i], count) % count for i in state.values()}

    def at(node: Node, stage: int) -> tuple[Node, int]:
        return node, stages.get(node, stage)

    outputs = [at(x, stages[graph.inputs[state[i]]] if i in state else count - 1) for i, x in enumerate(graph.outputs)]
    kept = [at(x, 0) for x in (*graph.effects, *(graph.inputs[i] for i in state.values()))]
    ranks, made, copies = Ranks(), dict[tuple[Node, int], Node](), defaultdict[Node, list[Node]](list)
    for node, stage in post_order([*kept, *outputs], lambda item: [at(x, item[1]) for x in item[0].inputs]):
        made[node, stage] = copy = replace(node, inputs=tuple(made[at(x, stage)] for x in node.inputs))
        ranks |= dict.fromkeys((copy, *inside(node)), stage * stride)
        copies[node].append(copy)

    def tiling(node: Node) -> Tiling:
        return ranks[copies[node][0]] if len(copies[node]) == 1 else Tiles(None, tuple(ranks[x] for x in copies[node]))

    pieces = (copy for x in graph.inputs for copy in copies[x])
    staged = Graph.region(pieces, (made[x] for x in outputs), (made[at(x, 0)] for x in graph.effects))
    ends = [tiling(graph.inputs[state[i]]) if i in state else stage * stride for i, (_, stage) in enumerate(outputs)]
    return Placed(staged, ranks, list(map(tiling, graph.inputs)), ends)


class _Stages:
    """Assigns stages. A stage begins at a layer, which is a use of a weight, or a loop.

    A matmul of the backward pass is recognised by its using a weight transposed.
    """

    def __init__(self, graph: Graph, activations: Container[Node], count: int) -> None:
        depths: dict[Node, int] = {}
        for node in graph.nodes:
            depths[node] = 1 + max((depths[x] for x in node.inputs if x in activations), default=0)
        self._nodes, self._active = (
            sorted(filter(activations.__contains__, graph.nodes), key=depths.__getitem__),
            activations,
        )
        self._forward_of: dict[Node, Node] = {}
        """This maps a matmul of the backward pass to the forward matmul with the same weight."""
        self._backward: set[Node] = set()
        layers = self._latest_layers()
        work = Counter[int]()
        for node, latest in layers.items():
            work[depths[latest]] += time_of(node)
        stages, done = {}, 0
        for depth in sorted(work):
            stages[depth] = min((2 * done + work[depth]) * count // max(2 * work.total(), 1), count - 1)
            done += work[depth]
        self.of = {node: stages[depths[latest]] for node, latest in layers.items()}
        self._follow_backward()

    def _latest_layers(self) -> dict[Node, Node]:
        """Maps each node of the forward pass to the latest layer that it depends on, if any."""
        latest: dict[Node, Node] = {}
        order: dict[Node, int] = {}
        uses: dict[tuple[Node, bool], Node] = {}
        for node in self._nodes:
            slot = weight_slot(node, self._active)
            if slot is not None and isinstance(node.op, CONTRACTIONS):
                weight, transposed = underlying(node.inputs[slot]), _is_transposed(node.inputs[slot]) == slot
                if isinstance(node.op, Convolution):
                    transposed = isinstance(node.op, ConvTranspose)
                if forward := uses.get((weight, not transposed)):
                    self._forward_of[node] = forward
                elif self._backward.isdisjoint(node.inputs):
                    uses[weight, transposed] = node
            if node in self._forward_of or not self._backward.isdisjoint(node.inputs):
                self._backward.add(node)
            elif slot is not None or isinstance(node.op, RegionOp):
                latest[node], order[node] = node, len(order)
            elif earlier := [latest[x] for x in node.inputs if x in latest]:
                latest[node] = max(earlier, key=order.__getitem__)
        return latest

    def _follow_backward(self) -> None:
        """Places the backward pass: a gradient moves to an earlier stage when it meets a tensor saved only there."""
        reach = dict(self.of)
        for node, stage in self.of.items():
            reach |= {x: stage for x in map(underlying, node.inputs) if reach.get(x, stage) < stage}
        reach |= {x: max(stage, reach.get(underlying(x), 0)) for x, stage in reach.items()}
        for node in filter(self._backward.__contains__, self._nodes):
            placed = [x for x in node.inputs if x in reach]
            large = [x for x in placed if elements(underlying(x)) > 1]
            stage = (
                self.of[self._forward_of[node]]
                if node in self._forward_of
                else min(map(reach.__getitem__, large or placed))
            )
            self.of[node] = reach[node] = stage


def _is_transposed(node: Node) -> bool:
    transposes = 0
    while node is not underlying(node):
        transposes += isinstance(node.op, Permute) and node.op.axes[-1] != len(node.shape) - 1
        (node,) = node.inputs
    return transposes % 2 == 1
