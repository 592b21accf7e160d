"""Fusion: decides which tensors are stored, and gathers all other work into the kernels that store them.

The graph is swept once, from its outputs back. A kernel asks for the elements it needs as (node, index) pairs, a view
passes the request on with another index, and a node that only one kernel asks for, at one index, is computed there. A
node that cannot be is stored, and opens a kernel of its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from tandem.compiler.fusion.duplication import duplicated_producers
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.block_scan import BlockScan
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.control import Result
from tandem.compiler.ir.flash_attention import Attend, Scores, Summary
from tandem.compiler.ir.graph import Graph, Node, post_order
from tandem.compiler.ir.im2col import Patches
from tandem.compiler.ir.kernel import Axis, new_axis
from tandem.compiler.ir.primitives import (
    Cast,
    Concat,
    Constant,
    Contraction,
    Elementwise,
    Gather,
    Hint,
    Input,
    Iota,
    MultiResult,
    Overwrite,
    Reduce,
    Scatter,
    Shape,
    Update,
    View,
    replace_axis,
)
from tandem.compiler.ir.symbolic import Size, product, vmax
from tandem.compiler.ir.views import base_of, merges_axes
from tandem.compiler.target import Target

Element: TypeAlias = tuple[Node, Shape]

_MOST_SCORES = 2
_LEAST_REPEATS, _LEAST_LOOKUPS = 1024, 32
"""How often a kernel must repeat a small tensor's arithmetic, or its gather, for that to get a kernel of its own."""


@dataclass(frozen=True, kw_only=True)
class FusionLimits:
    """The size at which fusion stops adding to a group."""

    operations: int
    operands: int
    outputs: int

    def within(self, other: "FusionLimits") -> "FusionLimits":
        return FusionLimits(
            operations=min(self.operations, other.operations),
            operands=min(self.operands, other.operands),
            outputs=min(self.outputs, other.outputs),
        )


@dataclass(frozen=True)
class Anchor:
    """The reductions or the contraction that a group is built around, which decide its kernel's family."""

    column: Axis | None = None
    """The axis that the reductions run along. It need not be among the group's axes."""
    contraction: Element | None = None
    key: Axis | None = None
    """The axis of the keys, if the contraction is flash attention."""
    scores: int = 0
    """The QKᵀ matmuls that flash attention computes."""
    scans: bool = False
    """Whether the group is built around a scan along the column, and so takes in no reduction."""


@dataclass(eq=False)
class Group:
    """A fusion group is the work of one kernel, which writes `value` to `output` at `store_index`."""

    output: Node
    store_index: Shape
    value: Element
    axes: list[Axis]
    limits: FusionLimits
    inlined: Set[Node]
    """The gathers of the graph whose indices are values of their kernel, and need not be stored."""
    computed: set[Element] = field(default_factory=set)
    """The elements that the kernel computes. Whatever else they need is loaded."""
    anchor: Anchor = Anchor()
    operations: int = 0
    operands: int = 1
    tables: set[Node] = field(default_factory=set)
    """The tensors that it reads as a stencil or by computed indices. All loads of one count as one operand."""
    extras: tuple[Element, ...] = ()
    """The further whole tensors that it stores, after multi-output fusion."""
    log_sum_exp: Element | None = None
    """Where flash attention also stores the statistics of its softmax. Of two terms, the column picks one."""

    @property
    def has_room(self) -> bool:
        return self.operations < self.limits.operations and self.operands < self.limits.operands

    @property
    def outputs(self) -> list[Node]:
        return [self.output, *(node for node, _ in filter(None, (*self.extras, self.log_sum_exp)))]

    @cached_property
    def reads(self) -> list[tuple[Node, Shape | None]]:
        """The stored tensors that it needs, each with the index if it takes them element by element."""
        found: list[tuple[Node, Shape | None]] = [x for x in self.elements if x not in self.computed]
        direct = [x for element in self.computed for x in _read_directly(element[0], self.inlined)]
        if isinstance(self.output.op, Overwrite):
            direct += [self.output.inputs[0], *map(base_of, self.output.inputs[1:-1])]
        return found + [(node, None) for node in direct]

    @cached_property
    def elements(self) -> list[Element]:
        """All elements of a finished group, in an order that gives equal layers equal kernels."""
        return post_order([*reversed(self.extras), self.value], self.operands_of)

    def operands_of(self, element: Element) -> list[Element]:
        """The elements that one is made from. What a gather or a matmul reads straight from memory is not listed."""
        node, index = element
        match node.op if element in self.computed else None:
            case Elementwise() | Cast() | Hint():
                return [(source, index) for source in node.inputs]
            case Gather(axis) if node in self.inlined:
                return [(node.inputs[1], index[axis : axis + len(node.inputs[1].shape)])]
            case Attend() | Summary():
                assert self.anchor.key is not None
                at = (*index[: len(node.inputs[0].shape) - 1], self.anchor.key)
                return [(x, at) for x in node.inputs[::2]]
            case Reduce(_, axis):
                assert self.anchor.column is not None
                return [(node.inputs[0], (*index[:axis], self.anchor.column, *index[axis:]))]
            case BlockScan(_, axis, segment):
                carries = [(x, replace_axis(index, axis, index[axis] // segment)) for x in node.inputs[1:]]
                return [(node.inputs[0], index), *carries]
            case View() as view if (inner := view.source_index(index, node.inputs[0].shape)) is not None:
                return [(node.inputs[0], inner)]
        return []


def fuse(graph: Graph, target: Target, limits: Mapping[Node, FusionLimits]) -> list[Group | Node]:
    """The groups and the multi-result nodes, in an order they can run in.

    The group of a node in `limits` has those in place of the target's.
    """
    usual = FusionLimits(operations=target.max_operations, operands=target.max_operands, outputs=target.max_outputs)
    stored = {*graph.outputs, *(node for node in graph.nodes if node.op == Hint(stored=True))}
    duplicated = duplicated_producers(graph, target)
    epilogues = _epilogues(graph) if target.costs.overlaps_epilogues else set()
    inlined = set(filter(_is_lookup, graph.nodes)) if target.looks_up_bytes else set()
    if target.computes_indices:
        inlined = _inlined_gathers(graph)
        stored |= _sums_in_indices(inlined)
    requests: dict[Node, dict[tuple[Group, Shape], None]] = defaultdict(dict)
    groups: list[Group | Node] = []

    def is_operand(node: Node) -> bool:
        """Whether a value would be one more buffer to load. A stencil's taps count later, by their tensor."""
        return uniform_value(node) is None and not (target.caches_loads and _is_tap(node))

    def compute(group: Group, element: Element) -> None:
        node = element[0]
        group.computed.add(element)
        group.operations += not (isinstance(node.op, View | Constant) or _is_tap(node))
        group.operands -= is_operand(node)
        for source, index in group.operands_of(element):
            group.operands += (group, index) not in requests[source] and is_operand(source)
            requests[source][group, index] = None
        stored.update(read := _read_directly(node, inlined))
        if node in inlined or (isinstance(node.op, Patches) and target.caches_loads):
            group.operands += read[0] not in group.tables
            group.tables.add(read[0])
        else:
            group.operands += len(read)

    for node in reversed(graph.nodes):
        asked = list(requests.pop(node, ()))
        anchor = None
        if len(asked) == 1 and node not in stored and asked[0][0].has_room:
            group, index = asked[0]
            # An epilogue costs nothing beside its matmul, and would cost its full time in a reduction kernel.
            stays_with_matmul = node in epilogues and group.anchor.column is not None
            is_hoisted = _is_worth_hoisting(node, group, target)
            if not (stays_with_matmul or is_hoisted or _is_better_stored(node, group, index, target, graph)):
                anchor = _anchor_with(node, group, index)
                group.anchor = anchor or group.anchor
        cheap = len(asked) <= duplicated.get(node, -1) and all(group.has_room for group, _ in asked)
        if anchor or ((cheap or _is_free(node)) and node not in stored):
            for group, index in asked:
                compute(group, (node, index))
            continue
        if isinstance(node.op, Input | Constant | Result):
            continue
        if isinstance(node.op, MultiResult):
            stored.update(node.inputs)
            groups.append(node)
            continue
        if isinstance(node.op, Overwrite):
            stored.update([node.inputs[0], *map(base_of, node.inputs[1:-1])])
        for group in reversed(_open(node, limits.get(node, usual), inlined)):
            groups.append(group)
            if isinstance(node.op, Concat | Overwrite):
                requests[group.value[0]][group, group.value[1]] = None
            else:
                group.anchor = _anchor_with(node, group, group.store_index) or group.anchor
                compute(group, group.value)
    return groups[::-1]


def _read_directly(node: Node, inlined: Set[Node]) -> list[Node]:
    """The tensors that computing a node takes straight from memory."""
    if node in inlined:
        return [base_of(node.inputs[0])]
    if isinstance(node.op, Attend):
        return [base_of(node.inputs[1])]  # Its weights are computed from scores.
    if isinstance(node.op, Contraction | Gather | Patches):
        return [base_of(source) for source in node.inputs]
    return [base_of(node)] if merges_axes(node) else []


def _inlined_gathers(graph: Graph) -> set[Node]:
    """The gathers of single elements by computed indices, as a binary search makes. A row would repeat its index."""
    return {
        node
        for node in graph.nodes
        if isinstance(node.op, Gather)
        and isinstance(base_of(node.inputs[1]).op, Elementwise | Cast | Gather)
        and product(node.shape) == product(node.inputs[1].shape)
    }


def _is_lookup(node: Node) -> bool:
    """Whether a node looks bytes up in a constant table of 256 bytes."""
    if not isinstance(node.op, Gather):
        return False
    table, indices = node.inputs
    is_table = isinstance(table.op, Constant) and table.shape == (256,) and table.dtype.itemsize == 1
    return is_table and isinstance(indices.op, Cast) and indices.inputs[0].dtype == dtypes.uint8


def _sums_in_indices(gathers: Set[Node]) -> set[Node]:
    """The reductions and matmuls that their indices come from. No schedule has a load that waits for one."""

    def operands(node: Node) -> tuple[Node, ...]:
        if node in gathers:
            return node.inputs[1:]
        return node.inputs if isinstance(node.op, Elementwise | Cast | View | Hint) else ()

    return {
        node
        for node in post_order(gathers, operands)
        if isinstance(node.op, Reduce | Summary | Contraction | BlockScan)
    }


def _epilogues(graph: Graph) -> set[Node]:
    """The matmuls, and the chains of elementwise nodes that are their only users."""
    found = {node for node in graph.nodes if isinstance(node.op, Contraction) and not isinstance(node.op, Scores)}
    for node in (node for node in graph.nodes if isinstance(node.op, Elementwise | Cast)):
        if any(x in found and len(graph.users[x]) == 1 for x in node.inputs):
            found.add(node)
    return found


def _open(node: Node, limits: FusionLimits, inlined: Set[Node]) -> list[Group]:
    """The groups that store a node: one, or one for each part that it writes."""
    groups = []
    start: Size = 0
    parts = (
        node.inputs if isinstance(node.op, Concat) else node.inputs[-1:] if isinstance(node.op, Overwrite) else [node]
    )
    for part in parts:
        axes = [new_axis(f"i{i}", size) for i, size in enumerate(part.shape)]
        index: Shape = tuple(0 if axis.extent == 1 else axis for axis in axes)
        place = index
        if isinstance(node.op, Concat):
            place = replace_axis(index, node.op.axis, start + index[node.op.axis])
            start += part.shape[node.op.axis]
        elif isinstance(node.op, Update):
            place = node.op.place(index)
        groups.append(Group(node, place, (part, index), [axis for axis in axes if axis.extent != 1], limits, inlined))
    return groups


def _is_tap(node: Node) -> bool:
    """Whether a node is one of a stencil's loads, with or without its cast."""
    return isinstance((node.inputs[0] if isinstance(node.op, Cast) else node).op, Patches)


def _is_free(node: Node) -> bool:
    """Whether a node costs so little that every kernel that needs it may compute it again."""
    if isinstance(node.op, Cast):
        return dtypes.holds(node.dtype, node.inputs[0].dtype)
    return isinstance(node.op, View | Iota | Patches) or uniform_value(node) is not None


def _is_better_stored(node: Node, group: Group, index: Shape, target: Target, graph: Graph) -> bool:
    """Whether a cast ends the epilogue of a large matmul that the group cannot compute, which would be stored wide."""
    if not isinstance(node.op, Cast) or not target.is_large(node.shape):
        return False

    def earlier(x: Node) -> list[Node]:
        is_step = x is node or (isinstance(x.op, Elementwise) and not target.costs.overlaps_epilogues)
        return [y for y in x.inputs if x is node or len(graph.users[y]) == 1] if is_step else []

    matmuls = (x for x in post_order([node], earlier) if isinstance(x.op, Contraction))
    return any(node.dtype.itemsize < x.dtype.itemsize and _anchor_with(x, group, index) is None for x in matmuls)


def _is_worth_hoisting(node: Node, group: Group, target: Target) -> bool:
    """Whether a large kernel would work a small tensor out of several inputs over and over, as a batch norm's scale."""
    if not (
        target.launch_pointers and isinstance(node.op, Elementwise | Gather) and target.is_large(group.output.shape)
    ):
        return False
    repeats = _LEAST_LOOKUPS if isinstance(node.op, Gather) else _LEAST_REPEATS
    if vmax(product(node.shape)) * repeats > vmax(product(group.output.shape)):
        return False
    steps = post_order(node.inputs, lambda x: x.inputs if isinstance(x.op, Elementwise | Cast | View) else ())
    sources = [x for x in steps if not isinstance(x.op, Elementwise | Cast | View | Constant)]
    return node.dtype in dtypes.FLOATS and len(sources) > 1 and all(isinstance(x.op, Input) for x in sources)


def _anchor_with(node: Node, group: Group, index: Shape) -> Anchor | None:
    """The anchor that the group has once it computes this element, or None if no kernel can do both."""
    anchor = group.anchor
    if not isinstance(node.op, Reduce | Summary | Contraction | BlockScan):
        return None if isinstance(node.op, Input | Constant | Concat | Overwrite | Result) else anchor
    if isinstance(node.op, Scores) and anchor.key in index[-2:]:
        return replace(anchor, scores=anchor.scores + 1) if anchor.scores < _MOST_SCORES else None
    positions = [(position, size) for position, size in zip(index, node.shape, strict=True) if size != 1]
    own = [axis for axis, size in positions if isinstance(axis, Axis) and axis.extent == size and axis in group.axes]
    if anchor.contraction or anchor.scans or isinstance(group.output.op, Scatter) or len(set(own)) < len(positions):
        return None
    others = [axis for axis in group.axes if axis not in own]
    if isinstance(node.op, BlockScan):
        along = index[node.op.axis]
        fits = not others and anchor.column is None
        return replace(anchor, column=along, scans=True) if fits and isinstance(along, Axis) else None
    if isinstance(node.op, Contraction | Summary):
        if others or anchor.column is not None:
            return None
        key = new_axis("key", node.inputs[0].shape[-1]) if isinstance(node.op, Attend | Summary) else None
        return replace(anchor, contraction=(node, index), key=key)
    length = node.inputs[0].shape[node.op.axis]
    column = anchor.column if anchor.column is not None else others[0] if others else new_axis("column", length)
    if column.extent != length or column in own or others not in ([], [column]):
        return None
    return replace(anchor, column=column)
