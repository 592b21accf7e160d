"""Reverse-mode automatic differentiation: `grad`, `value_and_grad` and `custom_gradient`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import cast
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.primitives import require
from tandem.compiler.transforms.vjp import differentiate
from tandem.errors import ProgramError
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.dependencies import Watched, depend_on
from tandem.frontend.regions import is_operand, placeholders, trace
from tandem.frontend.scope import open_scope
from tandem.frontend.tensor import Parameter, Tensor
from tandem.functions import asarray, ones, zeros_like
from tandem.functions.custom import with_gradients
from tandem.runtime.pytree import Path, flatten, is_number, is_tensor, map_tree, name_of, unflatten

__all__ = ["custom_gradient", "grad", "value_and_grad"]


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Returns a function that gives `function`'s value, one float, and its gradient in the arguments at `argnums`.

    The gradient is nested as the argument is. That of a module is a dict from each parameter that the function uses.
    With `has_aux`, the value is a pair, and its second part is passed through.
    """

    @functools.wraps(function)
    @implicit_jit
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        numbers = [argnums] if isinstance(argnums, int) else list(argnums)
        require(
            all(-len(args) <= i < len(args) for i in numbers), f"argnums is {argnums}, but the call has {len(args)}"
        )
        chosen = {i % len(args): args[i] for i in numbers}
        leaves, structure = flatten(chosen, lambda x: isinstance(x, int) or is_operand(x))
        tensors = list(map(asarray, leaves.values()))
        for path, x in zip(leaves, tensors, strict=True):
            require(x.dtype in dtypes.FLOATS, f"argument {name_of(path)} is {x.dtype}, and only floats have gradients")
        map_tree(_check_leaf, chosen)
        found = flatten(map_tree(_open_module, structure), lambda x: isinstance(x, Parameter))
        parameters = list(dict.fromkeys(found[0].values()))

        def call(*given: Tensor) -> Any:
            replaced, open_scope().is_differentiated = unflatten(structure, given), True
            return _checked_value(function(*(replaced.get(i, x) for i, x in enumerate(args)), **kwargs), has_aux)

        traced = trace(call, placeholders([x.type for x in tensors]), origins=tensors)
        graph, used = traced.graph(), [x for x in parameters if x in traced.captured]
        seed = ones(graph.outputs[0].shape, dtypes.arithmetic_type(graph.outputs[0].dtype)).node
        wanted = [*traced.arguments, *(traced.captured[x] for x in used)]
        forward, nodes = differentiate(graph, [seed] + [None] * (len(graph.outputs) - 1), wanted)
        nodes = [cast(node, x.dtype) for node, x in zip(nodes, wanted, strict=True)]
        both = Graph.region(forward.inputs, (*nodes, *forward.outputs), forward.effects)
        both = both.inlined(x.node for x in (*tensors, *traced.captured))
        open_scope().effects += both.effects
        gradients = list(map(Tensor, both.outputs[: len(nodes)]))
        of = dict(zip(used, gradients[len(tensors) :], strict=True))

        def of_parameters(path: Path, leaf: Any) -> Any:
            if hasattr(leaf, "parameters"):
                return {x: of[x] for x in _open_module(path, leaf) if x in of}
            return (of[leaf] if leaf in of else zeros_like(leaf)) if isinstance(leaf, Parameter) else leaf

        result = unflatten(map_tree(of_parameters, structure), gradients)
        picked = tuple(result[i % len(args)] for i in numbers)
        return traced.finish(both.outputs[len(nodes) :], tensors), picked[0] if isinstance(argnums, int) else picked

    return differentiated


def _check_leaf(path: Path, leaf: Any) -> None:
    require(
        leaf is None or is_number(leaf) or hasattr(leaf, "parameters"),
        f"argument {name_of(path)} has type {type(leaf).__name__}; a gradient is in tensors and modules, "
        "also inside tuples, lists and dicts",
    )


def _open_module(path: Path, leaf: Any) -> Any:
    if not hasattr(leaf, "parameters"):
        return leaf
    parameters = list(leaf.parameters())
    depend_on(leaf, "requires_grad", lambda: tuple(map(attrgetter("requires_grad"), parameters)))
    return {x: x for x in parameters if x.requires_grad}


def _checked_value(returned: Any, has_aux: bool) -> Any:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    require(is_pair or not has_aux, "with has_aux, the function must return (value, anything)")
    value = returned[0] if has_aux else returned
    require(
        is_tensor(value), f"a gradient is of one float, not a {type(value).__name__}; has_aux lets more be returned"
    )
    value = asarray(value)
    require(
        value.raw_size == 1 and value.dtype in dtypes.FLOATS, f"a gradient is of one float, not {value.type}; sum it"
    )
    return (value, returned[1]) if has_aux else value


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Returns a function that gives only the gradient of `value_and_grad`, or with `has_aux` (gradient, aux)."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    @implicit_jit
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


class custom_gradient(Watched):
    """Decorates a function with a custom VJP, which is the function that its `gradient` method decorates.

    The VJP takes the result's cotangent, the result and the arguments, and returns each argument's cotangent or None.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._rule: Callable[..., Any] | None = None

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        self._rule = rule
        return rule

    @implicit_jit
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (bound := inspect.signature(self._function).bind(*args, **kwargs)).apply_defaults()
        require(not bound.kwargs, "a function with a custom gradient cannot have keyword-only parameters")
        args = bound.args
        leaves, structure = flatten(args)
        tensors = list(map(asarray, leaves.values()))
        inputs = placeholders([x.type for x in tensors])
        traced = trace(lambda *given: self._function(*unflatten(structure, given)), inputs, origins=tensors)
        for x in traced.captured:
            require(
                x.dtype not in dtypes.FLOATS or not x.may_have_gradient,
                f"a function with a custom gradient uses {x.type} from outside, which would get none; pass it in",
            )
        graph = traced.graph().inlined(x.node for x in (*tensors, *traced.captured))
        open_scope().effects += graph.effects
        results, shape = flatten(traced.finish(graph.outputs, tensors))

        def rule(cotangents: Sequence[Tensor], values: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Any]:
            if self._rule is None:
                raise ProgramError("a function with a custom gradient has none yet; decorate one with its `.gradient`")
            given = self._rule(unflatten(shape, cotangents), unflatten(shape, values), *unflatten(structure, operands))
            given = given if isinstance(given, tuple) and (len(args) > 1 or len(given) == 1) else (given,)
            require(len(given) == len(args), f"a custom gradient must give {len(args)} values, one for each argument")
            gradients, _ = flatten(given, is_number)
            return [gradients.get(path) for path in leaves]

        return unflatten(shape, with_gradients(list(results.values()), rule, tensors))
