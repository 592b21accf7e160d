"""The order in which a routed graph's nodes would start, if each device took the earliest of its own that is ready.

Every device starts its messages in this one order, and waits only for those that it has started, so none can deadlock.
A pipeline's schedule comes from it too: a micro-batch goes forward and back before later ones, and gaps are filled.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable

from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.unbacked import only_unbacked
from tandem.compiler.sharding.costs import flight_time, products, time_of
from tandem.compiler.sharding.placed import Ranks
from tandem.compiler.sharding.routing import Hop


class Timetable:
    def __init__(self, graph: Graph, ranks: Ranks) -> None:
        self.order: list[Node] = []
        self.flights: dict[Node, list[int]] = {}
        """Of each hop: the multiply-accumulates that its receiver has begun when it sets out, and when it arrives."""
        self._nodes, self._ranks, self._products = graph.nodes, ranks, Counter[int]()
        self._ready: dict[int, list[int]] = defaultdict(list)
        self._working: dict[int, int] = {}
        self._ends: list[tuple[int, int]] = []
        users, missing = self._dependencies()
        self._release([i for i, count in enumerate(missing) if not count], 0, set())
        while self._ends:
            now, done = heapq.heappop(self._ends)
            if self._working.get(rank := ranks[node := self._nodes[done]]) == done:
                del self._working[rank]
            else:
                self.flights[node].append(self._products[rank])
            for user in users[done]:
                missing[user] -= 1
            self._release((user for user in users[done] if not missing[user]), now, {rank})

    def _dependencies(self) -> tuple[list[list[int]], list[int]]:
        """The users of each node, and how many it needs. Effects keep their order, and sizes are measured first."""
        positions, effect = {node: i for i, node in enumerate(self._nodes)}, list[int]()
        users: list[list[int]] = [[] for _ in self._nodes]
        counts = []
        for i, node in enumerate(self._nodes):
            ordered = node.op.has_effect or only_unbacked(node.dims)
            counts.append(len(needs := {*map(positions.__getitem__, node.inputs), *(effect if ordered else ())}))
            for need in needs:
                users[need].append(i)
            effect = [i] if node.op.has_effect else effect
        return users, counts

    def _release(self, items: Iterable[int], now: int, woken: set[int]) -> None:
        for i in items:
            rank = self._ranks[node := self._nodes[i]]
            if isinstance(node.op, Hop):
                self.flights[node] = [self._products[rank]]
                self._start(i, now + flight_time(node))
            else:
                heapq.heappush(self._ready[rank], i)
                woken.add(rank)
        for rank in sorted(woken):
            if rank not in self._working and self._ready[rank]:
                self._working[rank] = i = heapq.heappop(self._ready[rank])
                self._products[rank] += products(self._nodes[i])
                self._start(i, now + time_of(self._nodes[i]))

    def _start(self, i: int, end: int) -> None:
        self.order.append(self._nodes[i])
        heapq.heappush(self._ends, (end, i))
