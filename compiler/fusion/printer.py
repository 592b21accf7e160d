"""The textual form of fusion groups and of tasks, in terms of the graph's own names for its nodes."""

from collections.abc import Mapping, Sequence

from tandem.compiler.fusion.grouping import Group
from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.kernel_printer import format_kernel
from tandem.compiler.ir.printer import node_names


def format_groups(groups: Sequence[Group | Node], graph: Graph) -> str:
    """A line for each group: what it stores, the nodes that it computes, and what it loads."""
    names, lines = node_names(graph), []
    for group in groups:
        if isinstance(group, Node):
            lines.append(f"{names[group]} = {type(group.op).__name__}({', '.join(names[x] for x in group.inputs)})")
            continue
        computed = dict.fromkeys(names[x[0]] for x in group.elements if x in group.computed)
        read = dict.fromkeys(names[node] for node, _ in group.reads)
        lines.append(f"{', '.join(names[x] for x in group.outputs)} = fusion[{' '.join(computed)}]({', '.join(read)})")
    return "\n".join(lines)


def format_tasks(tasks: Sequence[Task], graph: Graph, aliases: Mapping[Node, Node] | None = None) -> str:
    """The kernels, and then a line for each task. `aliases` gives the tensor whose name each one's buffer has."""
    names, kernels, lines = node_names(graph), dict[Kernel, int](), []

    def listed(nodes: Sequence[Node]) -> str:
        return ", ".join(names.setdefault(aliases[x] if aliases else x, f"%{len(names)}") for x in nodes)

    for task in tasks:
        called = " ".join(f"k{kernels.setdefault(x.kernel, len(kernels))}" for x in task.kernels)
        line = f"{called or type(task.node.op).__name__}({listed(task.reads)})"
        line = f"{listed(task.writes)} = {line}" if task.writes else line
        lines.append(line if task.launch is None else f"{line} in launch {task.launch}")
    return "\n".join([*(f"k{number} = {format_kernel(kernel)}" for kernel, number in kernels.items()), *lines])
