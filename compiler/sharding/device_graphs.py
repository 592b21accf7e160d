"""Cuts a routed graph into a graph for each device, in which a hop is a send on one and a receive on another."""

from collections import defaultdict
from dataclasses import replace

from tandem.compiler.ir.control import Check, ReadSize, Recv, RegionOp, Result, Send, results_of
from tandem.compiler.ir.graph import Graph, Node, apply, layer, topological
from tandem.compiler.ir.primitives import Gather, Scatter
from tandem.compiler.sharding.placed import Ranks
from tandem.compiler.sharding.routing import Hop
from tandem.compiler.sharding.timetable import Timetable


def cut_up(graph: Graph, ranks: Ranks, *, all_steer: bool = False) -> dict[int, Graph]:
    """For each rank that has a part in it. With `all_steer`, a branch may depend on any message."""
    new = {node: node for node in graph.inputs}
    flows: dict[tuple[Node, int], Node] = {}
    effects: dict[int, list[Node]] = defaultdict(list)
    steering, timetable = _steering(graph), Timetable(graph, ranks)

    def add(node: Node, rank: int) -> Node:
        if node.op.has_effect:
            effects[rank].append(node)
        return node

    for node in timetable.order:
        with layer(node.layer):
            match node.op:
                case Hop(link):
                    send = Send(link ^ 1, all_steer or node in steering)
                    add(apply(send, new[node.inputs[0]]), ranks[node.inputs[0]])
                    (new[node],) = results_of(add(apply(Recv(link, node.type, *timetable.flights[node])), ranks[node]))
                case RegionOp(regions) as op:
                    parts = [cut_up(region, ranks, all_steer=True) for region in regions]
                    for rank in parts[0]:
                        operands = [new[x] for x in node.inputs[op.steering :] if ranks[x] == rank]
                        own = replace(op, regions=tuple(part[rank] for part in parts))
                        flows[node, rank] = add(apply(own, *operands[: op.steering], *operands), rank)
                case Result(index) if isinstance(flow := node.inputs[0].op, RegionOp):
                    number = sum(ranks[x] == ranks[node] for x in flow.regions[0].outputs[:index])
                    new[node] = apply(Result(number, node.type), flows[node.inputs[0], ranks[node]])
                case _:
                    new[node] = add(node.over(new), ranks[node])
    inputs, outputs = defaultdict[int, list[Node]](list), defaultdict[int, list[Node]](list)
    for ports, nodes in ((inputs, graph.inputs), (outputs, graph.outputs)):
        for node in nodes:
            ports[ranks[node]].append(new[node])
    return {
        rank: Graph.region(inputs[rank], outputs[rank], effects[rank]) for rank in sorted({*inputs, *outputs, *effects})
    }


def _steering(graph: Graph) -> set[Node]:
    """What an address or a branch may depend on."""
    roots: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.op, Gather | Scatter):
            roots.append(node.inputs[1])
        elif isinstance(node.op, RegionOp | ReadSize | Check):
            roots += node.inputs
    return set(topological(roots))
