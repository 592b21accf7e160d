"""Splits a joint graph into a forward and a backward one, with PyTorch's min-cut rematerialisation."""

import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tandem.compiler.ir.graph import post_order
from tandem.torch.values import expression, is_dense
from tandem.torch.views import changed_inputs, is_view

_MASK = 3
"""The mask is this argument of attention's gradient."""
SAVED_ORDER = "tandem_memory_order"
"""The key, in a node's metadata, of the order in memory that Tandem has chosen for a saved tensor's axes."""
LIFETIME = "tandem_lifetime"
"""The key of a name for how long an output lives. Outputs with one name may share an allocation."""


def partition(joint: fx.GraphModule, *arguments: Any, saves_channels_last: bool, **options: Any) -> Any:
    _keep_random_numbers(joint.graph)
    _keep_what_inputs_give(joint.graph, options.get("static_lifetime_input_indices") or ())
    _recompute_masks(joint.graph)
    _recompute_sparse_views(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, *arguments, **options)
    private = _private_activations(forward.graph, backward.graph, options["num_fwd_outputs"])
    for node in private:
        node.meta[LIFETIME] = "until the backward pass"
    if saves_channels_last:
        _save_images_channels_last(forward.graph, private)
    return forward, backward


def _private_activations(forward: fx.Graph, backward: fx.Graph, visible: int) -> dict[fx.Node, fx.Node]:
    """The saved tensors that only kernels read, with the input that each becomes. The first outputs are the user's."""
    outputs: Any = forward.output_node().args[0]
    received = {node.name: node for node in backward.find_nodes(op="placeholder")}
    saved = (
        x for x in outputs[visible:] if x.op != "placeholder" and x not in outputs[:visible] and x.name in received
    )
    return {node: received[node.name] for node in saved if not _shows_strides(received[node.name])}


def _save_images_channels_last(forward: fx.Graph, private: dict[fx.Node, fx.Node]) -> None:
    """Keeps those with the shape of a convolution's image or result NHWC, even where PyTorch would have NCHW."""
    convolutions = forward.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    shapes = {_shape(x) for node in convolutions for x in (node, node.all_input_nodes[0])}
    for node, received in private.items():
        if (shape := _shape(node)) in shapes:
            node.meta[SAVED_ORDER] = received.meta[SAVED_ORDER] = [0, *range(2, len(shape)), 1]


def _shape(node: fx.Node) -> tuple[Any, ...]:
    like = node.meta.get("val")
    return tuple(map(expression, like.shape)) if isinstance(like, torch.Tensor) else ()


def _shows_strides(node: fx.Node) -> bool:
    """Whether PyTorch itself will make a view of a tensor, for which that must have the strides that it expects."""
    return any(
        user.op == "output"
        or user.target is torch.ops.aten.as_strided.default
        or (is_view(user) and _shows_strides(user))
        for user in node.users
    )


def _keep_random_numbers(graph: fx.Graph) -> None:
    """Saves random numbers for the backward graph, even where checkpointing asks to draw them again."""
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for drawn in (node, *(user for user in node.users if user.target is operator.getitem)):
                drawn.meta.pop("recompute", None)


def _recompute_masks(graph: fx.Graph) -> None:
    """Has the backward graph make attention's masks again. Its kernels can then skip blocks, and read no mask."""

    def sources(node: fx.Node) -> list[fx.Node]:
        return [x for x in node.all_input_nodes if _is_index_work(x)]

    gradients = graph.find_nodes(op="call_function", target=torch.ops.tandem.attention_backward.default)
    masks = [x for node in gradients if isinstance(x := node.args[_MASK], fx.Node) and _is_index_work(x)]
    for node in post_order(masks, sources):
        _recompute(node)


def _recompute_sparse_views(graph: fx.Graph) -> None:
    """Saves the tensor that a slice or a broadcast views, since a graph would have to copy an input with gaps."""

    def is_sparse(node: fx.Node) -> bool:
        like: Any = node.meta.get("val")
        parts = like if isinstance(like, list | tuple) else [like]
        return is_view(node) and "recompute" not in node.meta and not all(map(is_dense, parts))

    for node in filter(is_sparse, graph.nodes):
        if node.target is not torch.ops.aten.as_strided.default:
            _recompute(node)


def _recompute(node: fx.Node) -> None:
    node.meta.setdefault("ac_graph_id", 0)
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _is_index_work(node: fx.Node) -> bool:
    """Whether a node computes integers or booleans, the same each time, and nothing says yet whether to save them."""
    like, tags = node.meta.get("val"), getattr(node.target, "tags", None)
    if tags is None or not isinstance(like, torch.Tensor) or like.is_floating_point() or "recompute" in node.meta:
        return False
    floats = (x for x in node.all_input_nodes if getattr(x.meta.get("val"), "is_floating_point", bool)())
    return torch.Tag.nondeterministic_seeded not in tags and not any(floats)


def _keep_what_inputs_give(graph: fx.Graph, weights: Container[int]) -> None:
    """Bans recomputation from an input that eager PyTorch would not save, since it may change before the backward pass.

    That leaves out weights that the function does not change, and whatever checkpointing asks to recompute.
    """
    changed = set(changed_inputs(graph).values())
    for i, node in enumerate(graph.find_nodes(op="placeholder")):
        if not isinstance(node.meta.get("val"), torch.Tensor):
            continue
        readers = list(_readers(node))
        is_saved = any(reader.meta.get("partitioner_tag") == "is_backward" for reader in readers)
        if node in changed or not (is_saved or i in weights):
            for reader in readers:
                if reader.meta.get("partitioner_tag") != "is_backward":
                    reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """The operators that read a tensor's elements, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from _readers(user)
        elif isinstance(user.meta.get("val"), torch.Tensor | tuple | list):
            yield user
