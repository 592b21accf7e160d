"""Orders a cascade's tasks: depth first through each chain of layers, with both units kept busy."""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from tandem.backends.chip.cascades.tiles import MapTile, Task, Tile, TiledMap
from tandem.compiler.ir.cascade import Cascade, WindowLayer, operands_of
from tandem.compiler.ir.graph import post_order
from tandem.isa.encoding import Unit

Jobs = Mapping[MapTile, Sequence[Task]]
"""A job is all the tasks that compute one tile. They run on one unit."""

_CHOICES, _HORIZON = 3, 64
"""A unit chooses among so many of its ready jobs, none of them more than so many places ahead of its turn."""


def depth_first(cascade: Cascade, maps: Sequence[TiledMap], jobs: Jobs, banks: int) -> list[MapTile]:
    """Runs each chain of layers stripe by stripe. A chain ends where the tiles that it keeps would pass `banks`."""
    chains: list[dict[int, None]] = [{}]
    kept = 0
    for layer in cascade.layers:
        sources = [maps[x.map] for operand in operands_of(layer) for x in operand]
        has_halo = isinstance(layer, WindowLayer) and layer.window[0].width > layer.window[0].stride
        keeps = sum(len(x.blocks) for x in sources) if len(maps[layer.output].stripes) > 1 and has_halo else 0
        if layer.output not in chains[-1] and (kept := kept + 2 * keeps) > banks:
            chains.append({})
            kept = 2 * keeps
        chains[-1][layer.output] = None
    last_reader = {x.map: layer.output for layer in cascade.layers for operand in operands_of(layer) for x in operand}
    order: dict[MapTile, None] = {}
    for chain in chains:
        ends = [maps[x] for x in chain if x in cascade.outputs or last_reader[x] not in chain]
        roots = sorted(((tile.rows.stop / x.map.height, tile) for x in ends for tile in x.tiles), key=lambda x: x[0])
        order |= dict.fromkeys(post_order((tile for _, tile in roots), lambda tile: _needs(tile, jobs), order))
    return list(order)


def _needs(tile: MapTile, jobs: Jobs) -> list[MapTile]:
    return list(dict.fromkeys(x for task in jobs[tile] for x in task.reads if isinstance(x, MapTile) and x in jobs))


def interleave(order: Sequence[MapTile], jobs: Jobs, lookahead: int) -> list[Task]:
    """List scheduling: a unit whose next job must wait runs a later one, while fewer than `lookahead` have done so."""
    ranks = {tile: rank for rank, tile in enumerate(order)}
    missing, users = [0] * len(order), defaultdict[int, list[int]](list)
    ready: dict[Unit, list[int]] = {Unit.MATRIX: [], Unit.VECTOR: []}
    for rank, tile in enumerate(order):
        for need in _needs(tile, jobs):
            missing[rank] += 1
            users[ranks[need]].append(rank)
        if not missing[rank]:
            ready[jobs[tile][0].unit].append(rank)
    running: dict[Unit, tuple[int, deque[Task]]] = {}
    unit_free, tile_free = dict.fromkeys(ready, 0), defaultdict[Tile, int](int)
    ahead: set[int] = set()
    turn, tasks = 0, list[Task]()

    def start_of(task: Task) -> int:
        return max(unit_free[task.unit], *(tile_free[tile] for tile in (*task.reads, *task.writes)))

    while turn < len(order) or running:
        offers = [(start_of(left[0]), rank, unit) for unit, (rank, left) in running.items()]
        last = turn + _HORIZON if len(ahead) < lookahead else turn
        if lookahead or not running:
            waiting = ((rank, unit) for unit in ready.keys() - running.keys() for rank in ready[unit][:_CHOICES])
            offers += ((start_of(jobs[order[rank]][0]), rank, unit) for rank, unit in waiting if rank <= last)
        start, rank, unit = min(offers)
        if unit not in running:
            ready[unit].remove(rank)
            running[unit] = rank, deque(jobs[order[rank]])
            ahead.add(rank)
            while turn in ahead:
                ahead.remove(turn)
                turn += 1
        tasks.append(task := running[unit][1].popleft())
        unit_free[unit] = start + task.cycles
        tile_free.update(dict.fromkeys((*task.reads, *task.writes), unit_free[unit]))
        if not running[unit][1]:
            del running[unit]
            for user in users[rank]:
                missing[user] -= 1
                if not missing[user]:
                    insort(ready[jobs[order[user]][0].unit], user)
    return tasks
