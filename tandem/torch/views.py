"""Views whose meaning depends on PyTorch's memory. PyTorch makes them, before the program runs or after it."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput

from tandem.compiler.ir.graph import post_order
from tandem.torch.values import examples, is_dense


def is_view(node: Any) -> bool:
    return is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def base_of(node: fx.Node) -> fx.Node:
    """The tensor that a chain of views starts from."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def split_off_strided_inputs(module: fx.GraphModule) -> fx.GraphModule | None:
    """Makes each `as_strided` of an input one more input, since it may reach any part of that input's storage.

    The module that it gives makes those views from the original inputs. A gradient's storage is not the user's.
    """
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    found = [
        node
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
        if (base := base_of(node)).op == "placeholder" and not base.name.startswith("tangents") and _is_metadata(node)
    ]
    if not found:
        return None
    views, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in post_order([*inputs, *found], lambda node: node.all_input_nodes):
        copies[node] = views.node_copy(node, copies.__getitem__)
    views.output([copies[node] for node in found])
    for node in found:
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(node.name))
        node.replace_all_uses_with(inputs[-1], propagate_meta=True)
    for node in reversed(graph.nodes):
        if node in copies and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return fx.GraphModule(module, views)


def _is_metadata(view: fx.Node) -> bool:
    """Whether making it takes no operator that computes a tensor."""
    needed = post_order([view], lambda node: node.all_input_nodes)
    return all(x.op == "placeholder" or is_view(x) or isinstance(x.meta["val"], torch.SymInt | int) for x in needed)


def split_off_views(module: fx.GraphModule) -> tuple[list[Any], list[fx.Node]]:
    """Takes out the outputs that share memory with an input or with each other, or that are a part of a tensor.

    It gives the outputs as they were, and the nodes that make those views, in order. The graph now gives their bases.
    """
    last: Any = module.graph.output_node()
    outputs = list(last.args[0])
    given = [node for node in outputs if isinstance(node, fx.Node)]
    sharers = Counter(map(base_of, set(given)))
    shared = {base for base, count in sharers.items() if count > 1 or base.op == "placeholder"}
    shared |= {base_of(node) for node in given if is_view(node) and _is_part(node.meta["val"])}
    wanted, views = dict.fromkeys(given), []
    for node in reversed(module.graph.nodes):
        if node in wanted and is_view(node) and base_of(node) in shared:
            del wanted[node]
            wanted |= dict.fromkeys(node.all_input_nodes)
            views.append(node)
    last.args = ([node for node in wanted if node.op != "placeholder"],)
    return outputs, views[::-1]


def output_builder(
    given: Sequence[fx.Node], views: Sequence[fx.Node], outputs: list[Any], aliased: Mapping[fx.Node, fx.Node]
) -> Callable[..., list[Any]]:
    """Returns a function that makes the views and lists the outputs, from the values of the `given` nodes.

    PyTorch makes a view of a changed input anew, with the strides of the same view of that input's new value. So each
    such value, a key of `aliased`, is first laid out as its input is.
    """
    graph = fx.Graph()
    new = {node: graph.placeholder(f"given_{i}") for i, node in enumerate(given)}
    for node in (*given, *views):
        if node not in new:
            new[node] = graph.create_node(node.op, node.target, *fx.node.map_arg((node.args, node.kwargs), new.get))
        if node in aliased:
            new[node] = graph.call_function(laid_out_as, (new[node], new[aliased[node]]))
    graph.output(list(fx.node.map_arg(outputs, new.get)))
    return fx.GraphModule({}, graph).forward


def changed_inputs(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node that is an input's new value, as an output or as the source of a copy, that input."""
    last: Any = graph.output_node()
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    outputs = zip(last.args[0], last.meta.get("desc", ()), strict=False)
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    returned = {node: inputs[x.mutated_input] for node, x in outputs if isinstance(x, InputMutationAOTOutput)}
    return returned | {copy.args[1]: copy.args[0] for copy in copies}


def laid_out_as(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The tensor's values, with the other's strides and storage offset."""
    if (tensor.stride(), tensor.storage_offset()) == (like.stride(), like.storage_offset()):
        return tensor
    storage = tensor.new_empty(like.untyped_storage().nbytes() // like.element_size())
    return storage.as_strided(like.shape, like.stride(), like.storage_offset()).copy_(tensor)


def _is_part(view: torch.Tensor) -> bool:
    """Whether a tensor of its own could not have its strides and its offset."""
    return not is_dense(view) or examples([view.storage_offset()]) != [0]
