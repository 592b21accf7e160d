"""Cuts a routed graph into a graph for each device, in which a hop is a send on one and a receive on another."""

from collections import defaultdict
from dataclasses import replace

from tandem.compiler.ir.control import Check, ReadSize, Recv, RegionOp, Result, Send, results_of
from tandem.compiler.ir.graph import Graph, Node, apply, layer, topological
from tandem.compiler.ir.primitives import Gather, Scatter
from tandem.compiler.sharding.list_scheduling import ListSchedule
from tandem.compiler.sharding.placed import Ranks
from tandem.compiler.sharding.routing import Hop


def per_device_graphs(graph: Graph, ranks: Ranks, *, all_affect_control: bool = False) -> dict[int, Graph]:
    """Returns the graph of each rank that has work. With `all_affect_control`, a branch may depend on any message."""
    new = {node: node for node in graph.inputs}
    region_ops: dict[tuple[Node, int], Node] = {}
    effects: dict[int, list[Node]] = defaultdict(list)
    control, schedule = _control_slice(graph), ListSchedule(graph, ranks)

    def add(node: Node, rank: int) -> Node:
        if node.op.has_effect:
            effects[rank].append(node)
        return node

    for node in schedule.order:
        with layer(node.layer):
            match node.op:
                case Hop(link):
                    send = Send(link ^ 1, all_affect_control or node in control)
                    add(apply(send, new[node.inputs[0]]), ranks[node.inputs[0]])
                    (new[node],) = results_of(add(apply(Recv(link, node.type, *schedule.flights[node])), ranks[node]))
                case RegionOp(regions) as op:
                    parts = [per_device_graphs(region, ranks, all_affect_control=True) for region in regions]
                    for rank in parts[0]:
                        operands = [new[x] for x in node.inputs[op.selectors :] if ranks[x] == rank]
                        own = replace(op, regions=tuple(part[rank] for part in parts))
                        region_ops[node, rank] = add(apply(own, *operands[: op.selectors], *operands), rank)
                case Result(index) if isinstance(producer := node.inputs[0].op, RegionOp):
                    number = sum(ranks[x] == ranks[node] for x in producer.regions[0].outputs[:index])
                    new[node] = apply(Result(number, node.type), region_ops[node.inputs[0], ranks[node]])
                case _:
                    new[node] = add(node.over(new), ranks[node])
    inputs, outputs = defaultdict[int, list[Node]](list), defaultdict[int, list[Node]](list)
    for ports, nodes in ((inputs, graph.inputs), (outputs, graph.outputs)):
        for node in nodes:
            ports[ranks[node]].append(new[node])
    return {
        rank: Graph.region(inputs[rank], outputs[rank], effects[rank]) for rank in sorted({*inputs, *outputs, *effects})
    }


def _control_slice(graph: Graph) -> set[Node]:
    """Returns the backward slice of all addresses and branches: the nodes that they may depend on."""
    roots: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.op, Gather | Scatter):
            roots.append(node.inputs[1])
        elif isinstance(node.op, RegionOp | ReadSize | Check):
            roots += node.inputs
    return set(topological(roots))
