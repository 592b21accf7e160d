"""Sharding propagation: extends a few seeds through a graph, its gradient and its regions, along one mesh axis.

A node takes its strategy from a sharded operand if it can, and otherwise from how its users want its result. A node
that gets no strategy is replicated. Any outcome is correct, since a tensor whose placement does not fit is resharded.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.composite import MultiComposite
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
    """The strategies chosen so far, and the worklist from which more follow."""

    def __init__(self, graph: Graph, shard_count: int) -> None:
        self.shard_count, self.nodes, self.strategies = shard_count, list(all_nodes(graph)), dict[Node, Strategy]()
        self.sources = {node: _sources(node) for node in self.nodes}
        """A node's sources are its operands.

        A region's input has the operand it stands for, and a result its producer.
        """
        for node in self.nodes:
            if isinstance(node.op, RegionOp):
                operands = node.inputs[node.op.selectors :]
                self.sources |= {x: (y,) for x, y in zip(node.op.regions[0].inputs, operands, strict=True)}
        self.users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        for node, sources in self.sources.items():
            for slot, source in enumerate(sources):
                self.users[source].append((node, slot))
        self._accumulators = {
            output: carried
            for body in (node.op.body for node in self.nodes if isinstance(node.op, Loop))
            for output, carried in zip(body.outputs, body.inputs, strict=False)
            if output.op == Elementwise(Fn.ADD) and uniform_value(self.sources[carried][0]) == 0
            if all(user is output or isinstance(user.op, Result) for user, _ in self.users[carried])
            if not self.users[output] and body.outputs.count(output) == 1 and carried not in body.outputs
        }
        """These are the values that a loop only adds to, from zero. They can stay partial sums until the loop ends."""
        self._positions = {node: i for i, node in enumerate(self.nodes)}
        self._worklist: list[tuple[bool, int]] = []
        """This heap visits nodes first forward, from the earliest, and then backward, from the latest."""

    @cached_property
    def inexact(self) -> set[Node]:
        """Returns the nodes that depend on a float. Ranks are compiled separately, and may round those differently."""
        users = defaultdict(list, {node: [user for user, _ in found] for node, found in self.users.items()})
        for body in (node.op.body for node in self.nodes if isinstance(node.op, Loop)):
            for output, carried in zip(body.outputs, body.inputs, strict=False):
                users[output].append(carried)
        return set(post_order((node for node in self.nodes if node.dtype in dtypes.FLOATS), users.__getitem__))

    def placement(self, node: Node) -> Placement:
        return self.strategies[node].result if node in self.strategies else None

    def split(self, node: Node) -> Split | None:
        return placement if isinstance(placement := self.placement(node), Split) else None

    def request(self, node: Node, slot: int, split: Split | None) -> None:
        """Shards the result (slot 0) or an operand in this way, unless the node has a strategy or no rule allows it."""
        if split and node not in self.strategies and (strategy := strategy_with(node, self.sources[node], slot, split)):
            self.decide(node, strategy)

    def decide(self, node: Node, strategy: Strategy) -> None:
        self.strategies[node] = strategy
        for user, _ in self.users[node]:
            heapq.heappush(self._worklist, (False, self._positions[user]))
        for source in self.sources[node]:
            heapq.heappush(self._worklist, (True, -self._positions[source]))

    def propagate(self) -> None:
        while self._worklist:
            backward, position = heapq.heappop(self._worklist)
            if (node := self.nodes[abs(position)]) not in self.strategies:
                visit = self._from_users if backward else self._from_operands
                visit(node)

    def _from_operands(self, node: Node) -> None:
        """Derives a strategy from the operands' placements. Of several, it takes the one that reshards the least."""
        sources = self.sources[node]
        given = [self.placement(x) for x in sources]
        if is_linear(node.op) and all(self.placement(x) == Partial() and len(self.users[x]) == 1 for x in sources):
            return self.decide(node, Strategy(Partial(), tuple(given)))

        if node in self._accumulators:
            for total, term in zip(sources, reversed(given), strict=True):
                if total is self._accumulators[node] and term == Partial() and total not in self.strategies:
                    self.decide(total, Strategy(Partial(), (None,)))
                    return self.decide(node, Strategy(Partial(), (Partial(), Partial())))

        def unmoved(strategy: Strategy) -> int:
            return sum(elements(x) for x, a, b in zip(sources, given, strategy.operands, strict=True) if a and a == b)

        strategies = (strategy_with(node, sources, slot, x) for slot, x in enumerate(given, 1) if isinstance(x, Split))
        if strategy := max(filter(None, strategies), key=unmoved, default=None):
            self.decide(node, strategy)
        return None

    def _from_users(self, node: Node) -> None:
        wanted = {self.strategies[user].operands[slot] for user, slot in self.users[node] if user in self.strategies}
        if len(wanted) == 1 and isinstance(split := wanted.pop(), Split):
            self.request(node, 0, split)


def _sources(node: Node) -> Sequence[Node]:
    if isinstance(node.op, MultiComposite):
        return node.inputs
    if not isinstance(node.op, Result):
        return () if isinstance(node.op, MultiResult) else node.inputs
    match node.inputs[0].op:
        case MultiComposite():
            return node.inputs
        case Loop((body,)):
            return (body.inputs[node.op.index],)
        case RegionOp(arms):
            return [arm.outputs[node.op.index] for arm in arms]
    return ()
