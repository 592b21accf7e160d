"""Writes back the inputs that a graph changes, such as batch norm's statistics, in one multi-tensor copy for each type.

PyTorch's own epilogue makes a copy for each, which takes the host longer than a whole CNN takes the GPU.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from tandem.torch.partitioning import LIFETIME
from tandem.torch.views import base_of

_Boxed: TypeAlias = Callable[[list[Any]], list[Any]]
_STORAGE_CHANGES = ("set_", "resize_")


def only_writes_data(module: fx.GraphModule) -> bool:
    """Whether a graph of Dynamo's leaves each input the storage that it has."""
    names = (getattr(node.target, "__name__", str(node.target)) for node in module.graph.nodes)
    return not any(name.startswith(_STORAGE_CHANGES) and not name.startswith("set_grad") for name in names)


def with_write_back(module: fx.GraphModule, compile_graph: Callable[[fx.GraphModule], _Boxed]) -> _Boxed:
    """Compiles a graph with its final copies into inputs turned into more outputs, and copies those after each call."""
    graph = module.graph
    if not (copies := graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)):
        return compile_graph(module)
    inputs = graph.find_nodes(op="placeholder")
    last: Any = graph.output_node()
    count, by_type = len(last.args[0]), defaultdict[Any, list[tuple[int, int]]](list)
    last.meta["desc"] = list(last.meta.get("desc") or [None] * count)
    for position, copy in enumerate(copies, count):
        target, value = copy.args[:2]
        if base_of(value).op == "placeholder":  # Another copy may overwrite it.
            with graph.inserting_before(copy):
                value = graph.call_function(torch.ops.aten.clone.default, (value,))
            value.meta["val"] = copy.meta["val"]
        if not any(x in last.all_input_nodes for x in (copy, value)):
            value.meta[LIFETIME] = "until it is copied"
        copy.replace_all_uses_with(value)
        graph.erase_node(copy)
        last.args = ([*last.args[0], value],)
        last.meta["desc"].append(InputMutationAOTOutput(target.meta["desc"]))
        by_type[target.meta["val"].dtype].append((inputs.index(target), position))
    compiled, groups = compile_graph(module), list(by_type.values())

    def call(arguments: list[Any]) -> list[Any]:
        targets = [[arguments[i] for i, _ in group] for group in groups]
        outputs = compiled(arguments)
        with torch.no_grad(), _unsafe_preserve_version_counter(_versioned(targets)):
            for own, group in zip(targets, groups, strict=True):
                torch._foreach_copy_(own, [outputs[i] for _, i in group])
        return outputs[:count]

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _versioned(targets: list[list[torch.Tensor]]) -> tuple[torch.Tensor, ...]:
    """PyTorch has already counted the change in these, before the graph saved any for its backward pass."""
    return tuple(x for group in targets for x in group if not x.is_inference())
