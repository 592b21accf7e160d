"""Kernels with several outputs. One that reads another's result element by element *rides* on it.

The value then never leaves fast memory, and is stored only if something else needs it. All readers of one that is
stored see it rounded alike.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tandem.compiler.fusion.grouping import Element, Group
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.kernel import Axis
from tandem.compiler.ir.primitives import Hint, Shape
from tandem.compiler.ir.symbolic import Size, Symbol, substitute, symbols
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.target import Target

_Work = Group | Node


def fuse_multi_output(works: Sequence[_Work], graph: Graph, target: Target) -> list[_Work]:
    """A rider moves up to its host, or the host down to it, where nothing between them forbids that."""
    if target.max_outputs == 1:
        return list(works)
    placed: dict[int, _Work] = dict(enumerate(works))
    reads = [work.reads if isinstance(work, Group) else [(x, None) for x in work.inputs] for work in works]
    readers: dict[Node, set[int]] = defaultdict(set)
    for i, read in enumerate(reads):
        for node, _ in read:
            readers[node].add(i)
    makers: dict[Node, int] = {}
    for i, work in enumerate(works):
        made = {node: makers.get(node, makers.get(node.inputs[0], -1) if node.inputs else -1) for node, _ in reads[i]}
        where, hosts = i, sorted({makers[node] for node in made if node in makers}, reverse=True)
        for j in hosts if isinstance(work, Group) and _is_plain(work) and not work.anchor.contraction else ():
            assert isinstance(work, Group)
            if not isinstance(host := placed[j], Group) or not (both := _joined(host, work, target)):
                continue
            rises = all(position <= j for position in made.values())
            if not rises and any(j < reader < i for node in host.outputs for reader in readers[node]):
                continue
            where, gone = (j, i) if rises else (i, j)
            del placed[gone]
            for node in {node for node, _ in (*host.reads, *reads[i])}:
                readers[node] -= {i, j}
                readers[node] |= {where} if node not in both.outputs else set()
            needed = (x for x in both.extras if readers[x[0]] or x[0] in graph.outputs)
            work = placed[where] = replace(both, extras=tuple(needed))
            break
        makers |= dict.fromkeys(work.outputs if isinstance(work, Group) else [work], where)
    return [placed[i] for i in sorted(placed)]


def _is_plain(group: Group) -> bool:
    """Whether it writes a whole tensor, and is no attention."""
    return group.value[0] is group.output and group.anchor.key is None


def _joined(host: Group, rider: Group, target: Target) -> Group | None:
    stored = dict([host.value, *host.extras])
    taken = [(node, index) for node, index in rider.reads if node in stored]
    if not _is_plain(host) or any(index is None for _, index in taken) or len(stored) >= target.max_outputs:
        return None
    if host.output.op == Hint(stored=True) or host.operations + rider.operations > target.max_operations:
        return None
    pairs = [(index, stored[node]) for node, index in taken if index is not None]
    if (axes := _matched(host, rider, pairs)) is None or unbacked(*(x for n, _ in rider.computed for x in n.dims)):
        return None

    def moved(element: Element) -> Element:
        return element[0], tuple(substitute(position, axes) for position in element[1])

    value, column = moved(rider.value), None if rider.anchor.column is None else axes[rider.anchor.column]
    assert column is None or isinstance(column, Axis)
    both = replace(
        host,
        output=rider.output,
        store_index=value[1],
        value=value,
        extras=(host.value, *host.extras),
        computed=host.computed | set(map(moved, rider.computed)),
        anchor=replace(host.anchor, column=column) if host.anchor.column is None else host.anchor,
        operations=host.operations + rider.operations,
    )
    return both if len(set(both.reads)) <= target.max_operands else None


def _matched(host: Group, rider: Group, pairs: Sequence[tuple[Shape, Shape]]) -> dict[Symbol, Size] | None:
    """The host's axis for each of the rider's. Each pair is where the rider reads a tensor and the host writes it."""
    axes: dict[Symbol, Size] = {}
    for ours, theirs in (pair for read, written in pairs for pair in zip(read, written, strict=True)):
        if ours == theirs == 0:
            continue
        if not (isinstance(ours, Axis) and isinstance(theirs, Axis) and ours.extent == theirs.extent):
            return None
        if axes.setdefault(ours, theirs) != theirs:
            return None
    own, hosts = ({x for x in (*group.axes, group.anchor.column) if x is not None} for group in (rider, host))
    if (
        host.anchor.column is not None
        and len(left := own - axes.keys()) == 1
        and (last := left.pop()).extent == host.anchor.column.extent
    ):
        axes[last] = host.anchor.column
    reached = symbols(*axes.values())
    if axes.keys() != own or len(reached) < len(own) or hosts - reached - {host.anchor.column}:
        return None
    if rider.anchor.column is not None and (host.anchor.contraction or axes[rider.anchor.column] != _along(host)):
        return None
    return axes


def _along(group: Group) -> Size:
    """The axis that its rows run along."""
    return group.store_index[-1] if group.anchor.column is None else group.anchor.column
