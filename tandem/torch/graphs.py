"""Builds on tensors what a graph of ATen's operators does, by running its nodes through the table."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.primitives import TensorType, require
from tandem.compiler.ir.symbolic import Size
from tandem.compiler.ir.symint import unwrap
from tandem.frontend import control_flow
from tandem.frontend.tensor import Tensor
from tandem.functions.shape_guards import with_shape
from tandem.functions.sizes import check
from tandem.importers.building import check_nodes, check_results, importing
from tandem.importers.registry import REGISTERED, refuse_missing
from tandem.torch.as_strided import with_layout
from tandem.torch.operators import find
from tandem.torch.table import BY_LAYOUT, UNREAD, name_of
from tandem.torch.values import (
    NUMBER_TYPES,
    OPERATIONS,
    as_size,
    element_type,
    expression,
    is_known,
    to_array,
)

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{f"_operator::{name}": getattr(operator, name) for name in OPERATIONS},
    **{f"math::{name}": getattr(F, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch::_sym_{name}": getattr(F, name) for name in ("sqrt", "sin", "cos", "log2")},
    "torch::sym_float": lambda x: x,
    "torch::sym_int": F.trunc,
    "torch::sym_ite": F.where,
    "torch::sym_max": F.maximum,
    "torch::sym_min": F.minimum,
    "torch::sym_not": F.logical_not,
    "aten::_local_scalar_dense": lambda x: F.reshape(x, ()),
}
"""These are the functions on Python numbers that are not sizes."""
_CONTROL: dict[str, Callable[..., Any]] = {
    "_operator::getitem": operator.getitem,
    "aten::_assert_async": lambda holds, message="an assertion failed": check(F.logical_not(F.all(holds)), message),
    "aten::_assert_scalar": lambda holds, message: None if holds is True else check(F.logical_not(holds), message),
    "aten::_assert_tensor_metadata": lambda *_, **__: None,
    "aten::sym_constrain_range_for_size": lambda *_, **__: None,
    "higher_order::cond": lambda pred, then, otherwise, operands: control_flow.cond(
        pred, partial(then, *operands), partial(otherwise, *operands)
    ),
    "higher_order::while_loop": lambda test, body, state, others: control_flow.while_loop(
        lambda state: test(*state, *others)[0], lambda state: body(*state, *others), list(map(F.asarray, state))
    ),
}


def layer_of(node: fx.Node) -> str:
    """The path of the module that it came from, and then the node's own name."""
    modules = [*(node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}).values()]
    path = re.sub(r"^L\['\w+'\]\.?", "", modules[-1][0]) if modules else ""
    return str(node.meta.get("custom", {}).get("layer") or f"{path}/{node.name}".lstrip("/"))


def check_operators(module: fx.GraphModule, missing: Sequence[tuple[str, str]] = ()) -> None:
    graphs = [(name, part.graph) for name, part in module.named_modules() if isinstance(part, fx.GraphModule)]
    check_nodes(sum(len(graph.nodes) for _, graph in graphs), max(name.count(".") for name, _ in graphs))
    calls = (node for _, graph in graphs for node in graph.nodes if node.op == "call_function")
    refuse_missing([*missing, *((name_of(node.target), layer_of(node)) for node in calls if not _is_supported(node))])


def _is_supported(node: fx.Node) -> bool:
    name, sizes = name_of(node.target), isinstance(node.meta.get("val"), torch.SymInt | int)
    return name in REGISTERED or name in _CONTROL or name in _ON_NUMBERS or sizes or bool(find(node.target))


def run_graph(module: fx.GraphModule, symbols: dict[Any, Size], *inputs: Any) -> list[Any]:
    """Builds a graph's results. A data-dependent size joins the symbols once a result has it."""
    values: dict[fx.Node, Any] = {}
    given = iter(inputs)
    for node in module.graph.nodes:
        match node.op:
            case "placeholder":
                values[node] = next(given)
            case "get_attr":
                found = operator.attrgetter(node.target)(module)
                is_graph = isinstance(found, fx.GraphModule)
                values[node] = partial(run_graph, found, symbols) if is_graph else F.asarray(to_array(found))
            case "call_function":
                with importing(name_of(node.target), layer_of(node), layer_of(node)):
                    values[node] = _call(node, symbols, values)
    results = fx.node.map_arg(node.args[0], values.__getitem__)
    return list(results) if isinstance(results, tuple | list) else [results]


def _call(node: fx.Node, symbols: dict[Any, Size], values: Mapping[fx.Node, Any]) -> Any:
    name, expected = name_of(node.target), node.meta.get("val")
    if isinstance(expected, torch.SymInt) and is_known(expected, symbols):
        return as_size(expected, symbols)
    if isinstance(expected, int | float):
        return expected
    arguments, named = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if name in _CONTROL:
        return _CONTROL[name](*arguments, **named)
    if name in _ON_NUMBERS:
        return _on_numbers(_ON_NUMBERS[name], arguments, NUMBER_TYPES[type(expected)])
    listed = list(expected) if isinstance(expected, tuple | list) else [expected]
    if narrowed := _float_scalars(node, listed, values):
        arguments, named = fx.node.map_arg((node.args, node.kwargs), lambda x: narrowed.get(x, values[x]))
    if name in REGISTERED:
        results = REGISTERED[name](*_in_order(node.target, arguments, named))
    else:
        first = next((_type_of(x, symbols) for x in listed if isinstance(x, torch.Tensor)), None)
        require(bool(function := find(node.target)), "its value depends on data, and cannot serve as a size")
        operands = list(_in_order(node.target, arguments, named))
        if name in BY_LAYOUT:
            operands = with_layout(node, operands, symbols, values)
        results = function and function(first, *operands)
    results = results if isinstance(results, tuple | list) else [results]
    used = (
        {user.args[1] for user in node.users if user.target is operator.getitem} if listed[0] is not expected else {0}
    )
    results = [
        _fitted(*pair, symbols) if i in used else None for i, pair in enumerate(zip(results, listed, strict=True))
    ]
    check_results(results)
    return results[0] if listed[0] is expected else results


def _on_numbers(function: Callable[..., Tensor], arguments: Sequence[Any], dtype: DType) -> Tensor:
    """Applies a function to Python numbers. Python's floats have 64 bits, and it converts integers to those."""
    operands = [F.asarray(x, NUMBER_TYPES.get(type(x))) for x in arguments]
    if dtypes.float64 in (dtype, *(x.dtype for x in operands)):
        operands = [F.astype(x, dtypes.float64) for x in operands]
    return F.astype(function(*operands), dtype)


def _float_scalars(node: fx.Node, results: Sequence[Any], values: Mapping[fx.Node, Any]) -> dict[fx.Node, Tensor]:
    """Converts Python floats to float32 for an operator on narrower floats, which should not compute in float64."""
    scalars = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.SymFloat)]
    if not scalars:
        return {}
    tensors = [x for x in (*results, *(x.meta.get("val") for x in node.all_input_nodes)) if isinstance(x, torch.Tensor)]
    is_narrow = 0 < max((x.dtype.itemsize for x in tensors if x.is_floating_point()), default=0) < 8
    return {x: F.asarray(values[x], dtypes.float32 if is_narrow else dtypes.float64) for x in scalars}


def _in_order(target: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Iterator[Any]:
    yield from arguments
    yield from (named.get(x.name, x.default_value) for x in target._schema.arguments[len(arguments) :])


def _type_of(tensor: torch.Tensor, symbols: dict[Any, Size]) -> TensorType:
    shape: Any = tuple(as_size(size, symbols) if is_known(size, symbols) else None for size in tensor.shape)
    return TensorType(element_type(tensor.dtype), shape)


def _fitted(result: Any, expected: Any, symbols: dict[Any, Size]) -> Any:
    if not isinstance(expected, torch.Tensor):
        return None if expected is None else result
    result = F.zeros(_type_of(expected, symbols).shape) if result is UNREAD else result
    require(isinstance(result, Tensor), "its function gives no tensor for this result")
    for ours, theirs in zip(unwrap(result.shape), map(expression, expected.shape), strict=False):
        if getattr(theirs, "is_Symbol", False):
            symbols.setdefault(theirs, ours)
    wanted = _type_of(expected, symbols)
    if unwrap(result.shape) != wanted.shape:
        message = f"it gives the shape {list(result.shape)}, and PyTorch has {list(wanted.shape)}"
        require(result.ndim == len(wanted.shape), message)
        sizes = zip(unwrap(result.shape), wanted.shape, strict=True)
        result = with_shape(result, tuple(ours if theirs is None else theirs for ours, theirs in sizes), message)
    return F.astype(result, wanted.dtype)
