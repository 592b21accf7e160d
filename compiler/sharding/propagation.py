"""Spreads a few choices through a graph, its gradient and its regions, along one axis of the mesh.

A node takes its way from a split operand if it can, and otherwise from how its users want it. One that gets none runs
whole on every member. Any outcome is right, since whatever does not fit is then moved.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.control import Loop, RegionOp, Result
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, post_order
from tandem.compiler.ir.primitives import Elementwise, MultiResult
from tandem.compiler.sharding.costs import elements
from tandem.compiler.sharding.placed import all_nodes
from tandem.compiler.sharding.placements import Partial, Placement, Split
from tandem.compiler.sharding.rules import Strategy, is_linear, strategy_with


class Propagation:
    def __init__(self, graph: Graph, members: int) -> None:
        self.members, self.nodes, self.ways = members, list(all_nodes(graph)), dict[Node, Strategy]()
        self.sources = {node: _sources(node) for node in self.nodes}
        """Its operands; but a region's input has the operand that it stands for, and a result what it comes from."""
        for node in self.nodes:
            if isinstance(node.op, RegionOp):
                operands = node.inputs[node.op.steering :]
                self.sources |= {x: (y,) for x, y in zip(node.op.regions[0].inputs, operands, strict=True)}
        self.users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        for node, sources in self.sources.items():
            for slot, source in enumerate(sources):
                self.users[source].append((node, slot))
        self._sums = {
            output: carried
            for body in (node.op.body for node in self.nodes if isinstance(node.op, Loop))
            for output, carried in zip(body.outputs, body.inputs, strict=False)
            if output.op == Elementwise(Fn.ADD) and uniform_value(self.sources[carried][0]) == 0
            if all(user is output or isinstance(user.op, Result) for user, _ in self.users[carried])
            if not self.users[output] and body.outputs.count(output) == 1 and carried not in body.outputs
        }
        """What a loop only adds to, from zero. Each member can keep a sum of its own until the loop ends."""
        self._positions = {node: i for i, node in enumerate(self.nodes)}
        self._agenda: list[tuple[bool, int]] = []
        """Nodes to look at: first forward, from the earliest, and then backward, from the latest."""

    @cached_property
    def inexact(self) -> set[Node]:
        """What depends on a float. Members are compiled apart, and may round it differently."""
        users = defaultdict(list, {node: [user for user, _ in found] for node, found in self.users.items()})
        for body in (node.op.body for node in self.nodes if isinstance(node.op, Loop)):
            for output, carried in zip(body.outputs, body.inputs, strict=False):
                users[output].append(carried)
        return set(post_order((node for node in self.nodes if node.dtype in dtypes.FLOATS), users.__getitem__))

    def spread(self, node: Node) -> Placement:
        return self.ways[node].result if node in self.ways else None

    def split(self, node: Node) -> Split | None:
        return spread if isinstance(spread := self.spread(node), Split) else None

    def ask(self, node: Node, slot: int, split: Split | None) -> None:
        """That the result (slot 0) or an operand be split so, unless the node has its way or cannot."""
        if split and node not in self.ways and (way := strategy_with(node, self.sources[node], slot, split)):
            self.decide(node, way)

    def decide(self, node: Node, way: Strategy) -> None:
        self.ways[node] = way
        for user, _ in self.users[node]:
            heapq.heappush(self._agenda, (False, self._positions[user]))
        for source in self.sources[node]:
            heapq.heappush(self._agenda, (True, -self._positions[source]))

    def settle(self) -> None:
        while self._agenda:
            backward, position = heapq.heappop(self._agenda)
            if (node := self.nodes[abs(position)]) not in self.ways:
                self._from_users(node) if backward else self._from_operands(node)

    def _from_operands(self, node: Node) -> None:
        """Of several ways, the one that leaves most where it is."""
        sources = self.sources[node]
        given = [self.spread(x) for x in sources]
        if is_linear(node.op) and all(self.spread(x) == Partial() and len(self.users[x]) == 1 for x in sources):
            return self.decide(node, Strategy(Partial(), tuple(given)))

        for total, term in zip(sources, reversed(given), strict=True) if node in self._sums else ():
            if total is self._sums[node] and term == Partial() and total not in self.ways:
                self.decide(total, Strategy(Partial(), (None,)))
                return self.decide(node, Strategy(Partial(), (Partial(), Partial())))

        def unmoved(way: Strategy) -> int:
            return sum(elements(x) for x, a, b in zip(sources, given, way.operands, strict=True) if a and a == b)

        ways = (strategy_with(node, sources, slot, x) for slot, x in enumerate(given, 1) if isinstance(x, Split))
        if way := max(filter(None, ways), key=unmoved, default=None):
            self.decide(node, way)
        return None

    def _from_users(self, node: Node) -> None:
        wishes = {self.ways[user].operands[slot] for user, slot in self.users[node] if user in self.ways}
        if len(wishes) == 1 and isinstance(wish := wishes.pop(), Split):
            self.ask(node, 0, wish)


def _sources(node: Node) -> Sequence[Node]:
    if not isinstance(node.op, Result):
        return () if isinstance(node.op, MultiResult) else node.inputs
    match node.inputs[0].op:
        case Loop((body,)):
            return (body.inputs[node.op.index],)
        case RegionOp(arms):
            return [arm.outputs[node.op.index] for arm in arms]
    return ()
