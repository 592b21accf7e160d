"""Horizontal fusion, or multi-tensor apply: independent calls of one kernel share a launch.

An optimizer makes such calls for the weights of equal layers. The pass runs before ordering and memory planning, which
then keep the calls of a launch together and their buffers apart.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import accumulate

from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir.buffer_layout import Layouts
from tandem.compiler.ir.control import Send, may_stop
from tandem.compiler.ir.graph import Graph, post_order
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.target import Target

_MOST_HELD = 8
"""The temporaries that a launch may keep alive, as a multiple of the bytes that move in the time of one launch."""


def most_calls(kernel: Kernel, target: Target) -> int:
    """The calls of a kernel that one launch can make."""
    if kernel.matrices or kernel.unbacked:
        return 1
    return max(target.launch_pointers // len(kernel.slots), 1)


def fuse_horizontally(
    tasks: Sequence[Task], predecessors: Sequence[Set[int]], graph: Graph, layouts: Layouts, target: Target
) -> list[Task]:
    """Returns the tasks, with one `launch` number for all those that are to share a launch.

    It plays the tasks through, and holds back those that could share a launch until nothing else can run. The ones that
    are then ready are independent, and giving them one launch cannot make a cycle.
    """
    held = _candidates(tasks, predecessors, graph, layouts, target)
    checks = list(accumulate(int(may_stop(task.node)) for task in tasks))
    kinds = {i: (tasks[i].kernels[0].kernel, checks[i]) for i in held}
    left, missing = Counter(kinds.values()), list(map(len, predecessors))
    successors: dict[int, list[int]] = defaultdict(list)
    for i, earlier in enumerate(predecessors):
        for j in earlier:
            successors[j].append(i)
    ready = [i for i, count in enumerate(missing) if not count]
    waiting: dict[tuple[Kernel, int], list[int]] = defaultdict(list)
    fused = list(tasks)
    while ready or waiting:
        if not ready:
            # A kernel that has no call still to come loses nothing by going first.
            kind = min(waiting, key=lambda x: (len(waiting[x]) < left[x], min(waiting[x])))
            done = sorted(waiting.pop(kind))
            left[kind] -= len(done)
            for launch in _launches(done, held, most_calls(kind[0], target), _MOST_HELD * target.costs.launch_bytes):
                for i in launch:
                    fused[i] = replace(tasks[i], launch=launch[0])
        elif (i := ready.pop()) in kinds:
            waiting[kinds[i]].append(i)
            continue
        else:
            done = [i]
        for later in (x for i in done for x in successors[i]):
            missing[later] -= 1
            if not missing[later]:
                ready.append(later)
    return fused


def _candidates(
    tasks: Sequence[Task], predecessors: Sequence[Set[int]], graph: Graph, layouts: Layouts, target: Target
) -> dict[int, int]:
    """The tasks that are worth holding back, each with the bytes of the temporaries that it keeps alive meanwhile."""
    temporaries = {node for task in tasks for node in task.writes} - set(graph.outputs)
    overwritten = {copy for task in tasks for copy, _ in task.overwrites}
    sends = (i for i, task in enumerate(tasks) if isinstance(task.node.op, Send))
    urgent = set(post_order(sends, lambda i: list(predecessors[i])))  # Another device waits for them.
    held = {}
    for i, task in enumerate(tasks):
        vanishes = task.node in overwritten and task.copied in temporaries  # Buffer assignment removes such a copy.
        if len(task.kernels) != 1 or task.overwrites or vanishes or i in urgent:
            continue
        nbytes = sum(vmax(layouts[x].nbytes) for x in (*task.reads, *task.writes) if x in temporaries)
        if nbytes <= target.costs.launch_bytes and most_calls(task.kernels[0].kernel, target) > 1:
            held[i] = nbytes
    counts = Counter(tasks[i].kernels[0].kernel for i in held)
    return {i: nbytes for i, nbytes in held.items() if counts[tasks[i].kernels[0].kernel] > 1}


def _launches(members: Sequence[int], held: dict[int, int], most: int, most_bytes: float) -> list[list[int]]:
    """Cuts ready tasks into launches, and leaves out any that is alone."""
    launches: list[list[int]] = [[]]
    nbytes = 0
    for i in members:
        if len(launches[-1]) == most or nbytes + held[i] > most_bytes:
            launches.append([])
            nbytes = 0
        launches[-1].append(i)
        nbytes += held[i]
    return [launch for launch in launches if len(launch) > 1]
