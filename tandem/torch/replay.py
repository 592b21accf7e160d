"""Calls the operators of an archive's graph on PyTorch's fake tensors, which have shapes and no data.

PyTorch traces those calls, and so takes out their mutations and decomposes them.
"""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch
import torch.fx.traceback

from tandem.errors import ModelError
from tandem.importers.building import check_nodes, importing
from tandem.importers.registry import REGISTERED
from tandem.torch.archive import scalar_type
from tandem.torch.as_strided import annotation
from tandem.torch.mutations import call_keeping_strides
from tandem.torch.recorded_strides import in_recorded_order
from tandem.torch.table import OPERATORS
from tandem.torch.values import OPERATIONS

_MEMORY_FORMATS = (None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d, torch.preserve_format)
_OUTSIDE = ("aten::from_file", "aten::_print")
"""The operators of the dispatcher that reach beyond their arguments."""


def _autocast(device: str, dtype: Any, enabled: bool, cached: Any, body: Callable[..., Any], *operands: Any) -> Any:
    with torch.autocast("cpu", dtype, enabled):
        return body(*operands)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in OPERATIONS},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("float", "int", "ite", "max", "min", "not")},
    "torch._sym_sqrt": torch.sym_sqrt,
    "torch.ops.higher_order.cond": torch.ops.higher_order.cond,
    "torch.ops.higher_order.while_loop": lambda test, body, state, others: torch.ops.higher_order.while_loop(
        lambda *x: test(*x)[0], body, tuple(state), tuple(others)
    ),
    "torch.ops.higher_order.wrap_with_autocast": _autocast,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": lambda enabled, body, *operands: body(*operands),
}


def _function(target: str) -> Callable[..., Any] | None:
    """Finds an operator by name. Only the dispatcher's are found, since fake tensors work for just those."""
    match target.split("."):
        case ["torch", "ops", space, name, overload] if f"{space}::{name}" not in _OUTSIDE:
            found: Any = getattr(getattr(getattr(torch.ops, space, None), name, None), overload, None)
            is_known = space in ("aten", "prims") or f"{space}::{name}" in ChainMap(REGISTERED, OPERATORS)
            is_operator = isinstance(found, torch._ops.OpOverload) and is_known
            if is_operator and (torch._C._dispatch_has_kernel(found.name()) or name.startswith("sym_")):
                return cast(Callable[..., Any], found)
    return _FUNCTIONS.get(target)


def _layer(node: Mapping[str, Any]) -> str:
    """The path of the module that it came from, and then its own name."""
    path = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].partition(",")[2].partition(",")[0]
    name = node.get("name") or node["target"]
    return f"{path}/{name}" if path and not path.startswith("_empty_nn_module_stack") else str(name)


def _nodes(graph: Mapping[str, Any], depth: int = 0) -> Iterator[Mapping[str, Any]]:
    check_nodes(len(graph["nodes"]), depth)
    for node in graph["nodes"]:
        yield node
        for inner in (x["arg"]["as_graph"]["graph"] for x in node["inputs"] if "as_graph" in x["arg"]):
            yield from _nodes(inner, depth + 1)


def unknown_operators(graph: Mapping[str, Any]) -> list[tuple[str, str]]:
    check_nodes(len(nodes := list(_nodes(graph))), 0)
    names = ((node["target"].removeprefix("torch.ops.").split(".")[:2], node) for node in nodes)
    return [("::".join(name), _layer(node)) for name, node in names if not _function(node["target"])]


def strided_offsets(graph: Mapping[str, Any]) -> list[bool]:
    """For each call of `as_strided`, whether it is given a storage offset."""
    calls = (node["inputs"] for node in _nodes(graph) if "as_strided" in node["target"])
    return [any(x["name"] == "storage_offset" and "as_none" not in x["arg"] for x in inputs) for inputs in calls]


def replay(graph: Mapping[str, Any], blank: Callable[[Any], Any], *inputs: Any) -> tuple[Any, ...]:
    """Runs a graph. `blank` makes a tensor from its description, for an unknown operator, so that tracing goes on."""
    values: dict[str, Any] = {}
    for target, value in zip(graph["inputs"], inputs, strict=True):
        _bind(target, value, values)
    for node in graph["nodes"]:
        function, layer = _function(node["target"]), _layer(node)
        if not function:
            for target in node["outputs"]:
                if "as_tensor" not in target:
                    raise ModelError(f"{node['target']} is not supported")
                _bind(target, blank(graph["tensor_values"][target["as_tensor"]["name"]]), values)
            continue
        by_name = isinstance(function, torch._ops.OpOverload)
        arguments = [
            (x["name"] if by_name and x.get("kind") == 2 else None, _value(x["arg"], values, blank))
            for x in node["inputs"]
        ]
        notes = {"layer": layer} | (annotation(arguments[0][1]) if "as_strided" in node["target"] else {})
        with importing(node["target"], layer, layer), torch.fx.traceback.annotate(notes):
            try:
                positional = [x for name, x in arguments if not name]
                results = call_keeping_strides(function, positional, {name: x for name, x in arguments if name})
            except (RuntimeError, AssertionError) as error:
                raise ModelError(f"PyTorch cannot trace it: {str(error).strip().partition(chr(10))[0]}") from error
            if node["target"].startswith("torch.ops.aten.squeeze") and _rank_matters(node, graph):
                _check_squeezed_axes(*(x for _, x in arguments))
        outputs = node["outputs"]
        listed = isinstance(results, tuple | list) and not (len(outputs) == 1 and "as_tensors" in outputs[0])
        for target, result in zip(outputs, results if listed else [results], strict=False):
            if "as_tensor" in target and _gives_new_tensors(function):
                result = in_recorded_order(result, graph["tensor_values"][target["as_tensor"]["name"]])
            _bind(target, result, values)
    return tuple(_value(output, values, blank) for output in graph["outputs"])


def _rank_matters(node: Mapping[str, Any], graph: Mapping[str, Any]) -> bool:
    """Whether an operator that is given axes reads the node's result, at once or after operators that are not."""
    results = {x["as_tensor"]["name"] for x in node["outputs"]}
    for user in graph["nodes"]:
        given = (x for item in user["inputs"] for x in item["arg"].get("as_tensors", [item["arg"].get("as_tensor")]))
        if any(x and x["name"] in results for x in given):
            if any(item["name"].startswith("dim") for item in user["inputs"]):
                return True
            results.update(x["as_tensor"]["name"] for x in user["outputs"] if "as_tensor" in x)
    return False


def _check_squeezed_axes(x: torch.Tensor, axes: int | list[int] | None = None) -> None:
    """Checks a squeeze. The export kept each dynamic axis, which eager PyTorch would remove where its size is 1."""
    for axis in range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes:
        if x.ndim and isinstance(size := x.shape[axis], torch.SymInt):
            message = "squeeze would remove a dynamic axis in this call; export a model that names the axis to squeeze"
            torch.ops.aten._assert_async.msg(torch.scalar_tensor(size, dtype=torch.int64) != 1, message)


def _gives_new_tensors(function: Callable[..., Any]) -> bool:
    return isinstance(function, torch._ops.OpOverload) and not any(x.alias_info for x in function._schema.returns)


def _bind(target: Mapping[str, Any], value: Any, values: dict[str, Any]) -> None:
    ((kind, content),) = target.items()
    if kind == "as_tensors":
        values.update(zip((x["name"] for x in content), value, strict=True))
    elif isinstance(content, dict) and (name := content.get("name") or content.get("as_name")):
        values[name] = value


def _value(argument: Mapping[str, Any], values: Mapping[str, Any], blank: Callable[[Any], Any]) -> Any:
    ((kind, content),) = argument.items()
    match kind.removeprefix("as_"):
        case "none":
            return None
        case "int" | "ints" | "int_lists" | "bool" | "bools" | "string" | "strings":
            return content
        case "float":
            return float(content)
        case "floats":
            return list(map(float, content))
        case "name":
            return values[content]
        case "tensor":
            return values[content["name"]]
        case "tensors":
            return [values[x["name"]] for x in content]
        case "sym_int" | "sym_bool" | "sym_float" | "optional_tensor":
            return _value(content, values, blank)
        case "sym_ints" | "sym_bools" | "sym_floats" | "optional_tensors":
            return [_value(x, values, blank) for x in content]
        case "scalar_type":
            return scalar_type(content)
        case "memory_format":
            return _MEMORY_FORMATS[content]
        case "layout" if content == 7:
            return torch.strided
        case "device":
            return torch.device("cpu")
        case "graph":
            return partial(replay, content["graph"], blank)
    raise ModelError(f"the model has an argument of the kind {kind!r}, which Tandem does not support")
