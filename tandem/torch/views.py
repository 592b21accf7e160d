"""Outputs that share memory with an input or with each other. They are views in PyTorch, and so must they be here."""

import operator
from collections import Counter
from typing import Any

from torch import fx


def split_off_views(module: fx.GraphModule) -> tuple[list[Any], list[fx.Node]]:
    """The outputs as they were, and the nodes that make such views, in order. The graph now gives what those need."""
    last: Any = module.graph.output_node()
    outputs, bases = list(last.args[0]), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        bases[node] = bases[node.args[0]] if _is_view(node) else node
    given = [node for node in outputs if isinstance(node, fx.Node)]
    sharers, wanted, views = Counter(map(bases.get, set(given))), dict.fromkeys(given), []
    for node in reversed(module.graph.nodes):
        if node in wanted and _is_view(node) and (bases[node].op == "placeholder" or sharers[bases[node]] > 1):
            del wanted[node]
            wanted |= dict.fromkeys(node.all_input_nodes)
            views.append(node)
    last.args = ([node for node in wanted if node.op != "placeholder"],)
    return outputs, views[::-1]


def _is_view(node: Any) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)
