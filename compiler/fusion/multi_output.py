"""Multi-output fusion: merges two groups into a kernel that stores the results of both.

In producer-consumer fusion, one group reads the other's result element by element. That value then stays in registers,
and is stored only if something else needs it. All readers of one that is stored see it rounded alike. In sibling
fusion, both groups read the same elements of a tensor, as the minimum and the maximum of its rows do.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tandem.compiler.fusion.grouping import Anchor, Element, Group
from tandem.compiler.ir.control import may_stop
from tandem.compiler.ir.flash_attention import Attend, Summary
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.im2col import Patches
from tandem.compiler.ir.kernel import Axis
from tandem.compiler.ir.primitives import Hint, Shape
from tandem.compiler.ir.symbolic import Size, Symbol, product, substitute, symbols, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.views import base_of, merges_axes
from tandem.compiler.target import Target

_Read: TypeAlias = tuple[Node, Shape | None]
_AxisMap: TypeAlias = dict[Symbol, Size]
"""For each axis of the later group, the earlier group's."""

_MOST_SIBLINGS = 8
"""The earlier readers of a tensor that are tried, so that a tensor with very many takes linear time."""
_MOST_TAPS = 4
_SHORT_COLUMN, _THREADS = 128, 256
"""One thread may reduce a column alone if that is no longer than this, or if each processor gets this many."""


def fuse_multi_output(groups: Sequence[Group | Node], graph: Graph, target: Target) -> list[Group | Node]:
    """Merges groups into multi-output kernels.

    Each group in turn tries its producers, the latest first, and then its siblings.
    """
    return _Merger(groups, graph, target).merged()


class _Merger:
    """Merges the groups of one graph.

    Groups are known by their positions. A merged group takes the position of one of its two parts.
    """

    def __init__(self, groups: Sequence[Group | Node], graph: Graph, target: Target) -> None:
        self._outputs, self._target, self._groups = set(graph.outputs), target, dict(enumerate(groups))
        self._reads: list[Sequence[_Read]] = [
            group.reads if isinstance(group, Group) else [(x, None) for x in group.inputs] for group in groups
        ]
        self._readers: dict[Node, set[int]] = defaultdict(set)
        self._visited: dict[Node, list[Node]] = defaultdict(list)
        """For each tensor, an output of each group so far that reads it."""
        self._producers: dict[Node, int] = {}
        self._of_logits: dict[int, int] = {}
        """The first group so far that takes the softmax or the log-sum-exp of some logits, by their number."""
        for i, reads in enumerate(self._reads):
            for node, _ in reads:
                self._readers[node].add(i)

    def merged(self) -> list[Group | Node]:
        barrier = -1
        for i, group in list(self._groups.items()):
            if isinstance(group, Node) and may_stop(group):
                barrier = i
            self._producers |= dict.fromkeys(group.outputs if isinstance(group, Group) else [group], i)
            if isinstance(group, Group) and self._target.attention_trains and (number := _logits_number(group)):
                self._merge_statistics(group, i, barrier, number)
            elif isinstance(group, Group) and _is_plain(group) and not group.anchor.contraction:
                if not unbacked(*(size for node, _ in group.computed for size in node.dims)):
                    self._merge(group, i, barrier)
                for node, _ in self._reads[i]:
                    self._visited[node].append(group.output)
        return [self._groups[i] for i in sorted(self._groups)]

    def _merge(self, later: Group, i: int, barrier: int) -> None:
        """Merges a group with its first partner that is legal and pays."""
        for j, earlier, axes in self._partners(later, i):
            if (place := self._meeting_place(i, j, barrier)) is None:
                continue
            if (both := _merged(earlier, later, axes, self._target)) and self._pays(earlier, later, both):
                return self._replace(i, j, place, both)
        return None

    def _merge_statistics(self, later: Group, i: int, barrier: int, number: int) -> None:
        """Has flash attention store the log-sum-exp that it finds anyway, in place of a kernel that finds only that."""
        earlier = self._groups.get(j := self._of_logits.setdefault(number, i))
        if j != i and isinstance(earlier, Group) and (place := self._meeting_place(i, j, barrier)) is not None:
            is_independent = not any(node in earlier.outputs for node, _ in later.reads)
            if is_independent and (both := _with_statistics(earlier, later) or _with_statistics(later, earlier)):
                self._replace(i, j, place, both)

    def _meeting_place(self, i: int, j: int, barrier: int) -> int | None:
        """The later group moves up to the earlier, or else that moves down, where nothing between them forbids it."""
        if max([barrier, *(self._position(node) for node, _ in self._reads[i])]) <= j:
            return j
        earlier = self._groups[j]
        assert isinstance(earlier, Group)
        return None if any(j < reader < i for node in earlier.outputs for reader in self._readers[node]) else i

    def _replace(self, i: int, j: int, place: int, both: Group) -> None:
        for node in {node for node, _ in (*self._reads[j], *self._reads[i])}:
            self._readers[node] -= {i, j}
            if node not in both.outputs:
                self._readers[node].add(place)
        self._producers |= dict.fromkeys(both.outputs, place)
        needed = tuple(x for x in both.extras if self._readers[x[0]] or x[0] in self._outputs)
        self._groups[place] = both if needed == both.extras else replace(both, extras=needed)
        self._reads[place] = both.reads
        del self._groups[i + j - place]

    def _position(self, node: Node) -> int:
        """Where a stored tensor is made, or -1 for an input or a constant."""
        return self._producers.get(node, self._producers.get(node.inputs[0], -1) if node.inputs else -1)

    def _partners(self, later: Group, i: int) -> Iterator[tuple[int, Group, _AxisMap]]:
        reads = self._reads[i]
        producers = {self._producers[node] for node, _ in reads if node in self._producers}
        for j in sorted(producers, reverse=True):
            if (
                isinstance(earlier := self._groups[j], Group)
                and (axes := _consumer_axes(earlier, reads, later)) is not None
            ):
                yield j, earlier, axes
        # The partial results of split reductions are siblings too, if one kernel stored them.
        partial = [x for j in producers if isinstance(group := self._groups[j], Group) for x in group.outputs]
        sources = [*(node for node, _ in reads), *partial]
        siblings = {self._producers[x] for node in sources for x in self._visited[node][-_MOST_SIBLINGS:]}
        for j in sorted((j for j in siblings - producers if j in self._groups), reverse=True):
            if not isinstance(earlier := self._groups[j], Group) or (axes := _sibling_axes(earlier, later)) is None:
                continue
            if self._are_siblings(earlier, later, axes, partial):
                yield j, earlier, axes

    def _are_siblings(self, earlier: Group, later: Group, axes: _AxisMap, partial: Sequence[Node]) -> bool:
        """Whether both read a tensor that spans all their axes, and neither keeps a large temporary alive longer."""
        if any(self._target.is_large(x.shape) and x not in self._outputs for x in (*earlier.outputs, later.output)):
            return False
        shared = {(base_of(node), node.shape, index) for node, index in (_moved(x, axes) for x in _loads(later))}
        return any(
            (base_of(node), node.shape, index) in shared
            or (base_of(node) in partial and later.anchor.column is not None)
            for node, index in _loads(earlier)
            if symbols(*index).issuperset(_all_axes(earlier))
        )

    def _pays(self, earlier: Group, later: Group, both: Group) -> bool:
        """Whether the kernel is worth having, on a device whose speed depends on coalescing and on short epilogues."""
        if self._target.costs.overlaps_epilogues:
            return True
        stored = [index for _, index in (both.value, *both.extras)]
        widest = [index for index in stored if symbols(*index).issuperset(_all_axes(both))]
        innermost = set(map(_innermost, widest))
        if len(innermost | ({both.anchor.column} - {None})) > 1:
            return False
        if both.anchor != earlier.anchor and sum(isinstance(x.op, Patches) for x, _ in earlier.computed) > _MOST_TAPS:
            return False  # A reduction kernel would not share a stencil's loads.
        if not both.anchor.contraction:
            return not self._adds_a_slow_pass(earlier, later)
        # A matmul has few threads, and streams more large tensors slower than a pointwise kernel does.
        return not any(self._target.is_large(node.shape) for node, _ in set(both.reads) - set(earlier.reads))

    def _adds_a_slow_pass(self, earlier: Group, later: Group) -> bool:
        """Whether a column reduction would then store whole columns, for which each thread takes a column alone."""
        column, axes = earlier.anchor.column, _all_axes(earlier)
        if column is None or len(later.axes) < len(axes) or vmax(column.extent) <= _SHORT_COLUMN:
            return False
        if vmax(product(axis.extent for axis in axes[:-1])) >= self._target.costs.processors * _THREADS:
            return False
        reduced = {node for node, index in (earlier.value, *earlier.extras) if column not in symbols(*index)}
        strided = any(
            column in symbols(*index) and column not in symbols(_innermost(index)) for _, index in _loads(earlier)
        )
        return strided and any(node in reduced for node, _ in later.reads)


def _logits_number(group: Group) -> int:
    op = group.anchor.contraction[0].op if group.anchor.contraction else None
    return op.logits if isinstance(op, Attend | Summary) else 0


def _with_statistics(attention: Group, statistics: Group) -> Group | None:
    assert attention.anchor.contraction and statistics.anchor.contraction
    (attend, at), (summary, own) = attention.anchor.contraction, statistics.anchor.contraction
    if not (isinstance(attend.op, Attend) and isinstance(summary.op, Summary) and attention.limits.outputs > 1):
        return None
    if attention.log_sum_exp or attention.value[0] is not attention.output or statistics.output.op != Hint(stored=True):
        return None
    axes: _AxisMap = {ours: theirs for ours, theirs in zip(own, at, strict=False) if isinstance(ours, Axis)}
    return replace(attention, log_sum_exp=_moved(statistics.value, axes))


def _innermost(index: Shape) -> Size:
    return next((position for position in reversed(index) if position != 0), 0)


def _is_plain(group: Group) -> bool:
    """Whether it writes a whole tensor, and is neither attention nor a scan."""
    return group.value[0] is group.output and group.anchor.key is None and not group.anchor.scans


def _loads(group: Group) -> list[Element]:
    """The elements that it loads, of stored tensors and of reshapes that merge their axes."""
    return [x for x in group.elements if x not in group.computed or merges_axes(x[0])]


def _all_axes(group: Group) -> list[Axis]:
    """A group's axes, and last the one that it reduces."""
    column = group.anchor.column
    return group.axes if column is None else [*(axis for axis in group.axes if axis != column), column]


def _moved(element: Element, axes: Mapping[Symbol, Size]) -> Element:
    return element[0], tuple(substitute(position, axes) for position in element[1])


def _merged(earlier: Group, later: Group, axes: _AxisMap, target: Target) -> Group | None:
    """The group that does the work of both, over the earlier one's axes, if it keeps within their limits."""
    limits = earlier.limits.within(later.limits)
    operations = earlier.operations + later.operations
    if not _is_plain(earlier) or earlier.output.op == Hint(stored=True):
        return None
    if earlier.anchor != Anchor() and any(node in later.inlined for node, _ in later.computed):
        return None  # An index may then depend on the reduction or the matmul.
    anchor, value = earlier.anchor, _moved(later.value, axes)
    counted = stored = [index for _, index in (value, earlier.value, *earlier.extras)]
    if anchor.column is not None and target.caches_loads and limits.outputs > 1:
        # One number for each row costs little to store, so there may be as many as the next kernel can read.
        counted = [index for index in stored if anchor.column in symbols(*index)]
    if len(counted) > limits.outputs or len(stored) > max(limits.operands, limits.outputs):
        return None
    if operations > limits.operations:
        return None
    if anchor.column is None and later.anchor.column is not None:
        column = axes[later.anchor.column]
        assert isinstance(column, Axis)
        anchor = replace(anchor, column=column)
    both = replace(
        earlier,
        output=later.output,
        store_index=value[1],
        value=value,
        extras=(earlier.value, *earlier.extras),
        computed=earlier.computed | {_moved(element, axes) for element in later.computed},
        anchor=anchor,
        operations=operations,
        limits=limits,
    )
    return both if len(set(both.reads)) <= limits.operands else None


def _sibling_axes(earlier: Group, later: Group) -> _AxisMap | None:
    """Two pointwise groups, or two reductions, whose axes have the same extents are matched axis by axis."""
    ours, theirs = _all_axes(later), _all_axes(earlier)
    if earlier.anchor.contraction or (earlier.anchor.column is None) != (later.anchor.column is None):
        return None
    return dict(zip(ours, theirs, strict=True)) if [x.extent for x in ours] == [x.extent for x in theirs] else None


def _consumer_axes(producer: Group, reads: Sequence[_Read], consumer: Group) -> _AxisMap | None:
    """The axes are matched by where the consumer reads the tensors that the producer writes."""
    stored = dict([producer.value, *producer.extras])
    axes: _AxisMap = {}
    for node, index in (read for read in reads if read[0] in stored):
        if index is None:
            return None
        for ours, theirs in zip(index, stored[node], strict=True):
            if ours == theirs == 0:
                continue
            if not (isinstance(ours, Axis) and isinstance(theirs, Axis) and ours.extent == theirs.extent):
                return None
            if axes.setdefault(ours, theirs) != theirs:
                return None
    own, column = set(_all_axes(consumer)), producer.anchor.column
    if column is not None and len(left := own - axes.keys()) == 1 and (last := left.pop()).extent == column.extent:
        axes[last] = column
    reached = symbols(*axes.values())
    if axes.keys() != own or len(reached) < len(own) or set(producer.axes) - reached - {column}:
        return None
    if consumer.anchor.column is not None:
        along = producer.store_index[-1] if column is None else column
        if producer.anchor.contraction or axes[consumer.anchor.column] != along:
            return None
    return axes
