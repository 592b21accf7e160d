"""List scheduling of a routed graph: each device starts the earliest of its nodes that is ready.

Every device starts its messages in this one global order, and waits only for those that it has started, so none can
deadlock. The pipeline schedule comes from it too: as in 1F1B, a micro-batch goes forward and back before later ones.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable

from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.unbacked import only_unbacked
from tandem.compiler.sharding.costs import macs, message_time, time_of
from tandem.compiler.sharding.placed import Ranks
from tandem.compiler.sharding.routing import Hop


class ListSchedule:
    def __init__(self, graph: Graph, ranks: Ranks) -> None:
        self.order: list[Node] = []
        self.flights: dict[Node, list[int]] = {}
        """For each hop, these are the multiply-accumulates that its receiver has begun when it leaves and arrives."""
        self._nodes, self._ranks, self._macs = graph.nodes, ranks, Counter[int]()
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
                self.flights[node].append(self._macs[rank])
            for user in users[done]:
                missing[user] -= 1
            self._release((user for user in users[done] if not missing[user]), now, {rank})

    def _dependencies(self) -> tuple[list[list[int]], list[int]]:
        """Returns each node's users and its number of predecessors.

        Effects keep their order, and sizes are read first.
        """
        positions, effect = {node: i for i, node in enumerate(self._nodes)}, list[int]()
        users: list[list[int]] = [[] for _ in self._nodes]
        counts = []
        for i, node in enumerate(self._nodes):
            ordered = node.op.has_effect or only_unbacked(node.dims)
            counts.append(len(needs := {*map(positions.__getitem__, node.inputs), *(effect if ordered else ())}))
            for need in needs:
                users[need].append(i)
            if node.op.has_effect:
                effect = [i]
        return users, counts

    def _release(self, items: Iterable[int], now: int, woken: set[int]) -> None:
        for i in items:
            rank = self._ranks[node := self._nodes[i]]
            if isinstance(node.op, Hop):
                self.flights[node] = [self._macs[rank]]
                self._start(i, now + message_time(node))
            else:
                heapq.heappush(self._ready[rank], i)
                woken.add(rank)
        for rank in sorted(woken):
            if rank not in self._working and self._ready[rank]:
                self._working[rank] = i = heapq.heappop(self._ready[rank])
                self._macs[rank] += macs(self._nodes[i])
                self._start(i, now + time_of(self._nodes[i]))

    def _start(self, i: int, end: int) -> None:
        self.order.append(self._nodes[i])
        heapq.heappush(self._ends, (end, i))
