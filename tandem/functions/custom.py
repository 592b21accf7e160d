"""Custom VJPs: values whose gradient is given by a rule, instead of being derived."""

from collections.abc import Callable, Sequence
from typing import Any

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import CustomVJP, results_of
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import require
from tandem.frontend.scope import Scope, current_scope, within
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, asarray

__all__ = ["stop_gradient"]


def with_gradients(
    results: Sequence[Tensor], rule: Callable[..., Sequence[Any]], operands: Sequence[Tensor]
) -> list[Tensor]:
    """Gives results a custom VJP. `rule(cotangents, results, operands)` returns each operand's gradient, or None."""
    outer = current_scope() or Scope(None)
    depth, names = outer.depth, outer.recording.names

    def on_nodes(*groups: Sequence[Node]) -> list[Node | None]:
        scope = Scope(None)
        scope.depth, scope.recording.names = depth, names  # Its sizes stand beside those of the code around it.
        with within(scope):
            given = rule(*(list(map(Tensor, group)) for group in groups))
            nodes = [None if x is None else asarray(x).node for x in given]
        require(not scope.captured, "a custom gradient may use only the tensors that it is given")
        require(not scope.effects, "a custom gradient cannot slice by a tensor, check, feed or receive; use td.where")
        for node, x in zip(nodes, groups[-1], strict=True):
            require(not node or node.shape == x.shape, f"a custom gradient gives {node and node.type} for {x.type}")
        return nodes

    node = apply(CustomVJP(len(results), on_nodes), *(x.node for x in (*results, *operands)))
    return list(map(Tensor, results_of(node)))


def with_gradient(result: Tensor, rule: Callable[..., Any], *operands: Tensor) -> Tensor:
    """Gives one result a custom VJP. `rule(cotangent, result, *operands)` returns a gradient, or a tuple of them."""
    if result.dtype not in dtypes.FLOATS:
        return result

    def listed(cotangents: Sequence[Tensor], results: Sequence[Tensor], given: Sequence[Tensor]) -> Sequence[Any]:
        gradients = rule(*cotangents, *results, *given)
        return gradients if isinstance(gradients, tuple) else [gradients]

    return with_gradients([result], listed, operands)[0]


def stop_gradient(x: TensorLike) -> Tensor:
    """Returns the same values, through which no gradient passes."""
    return with_gradient(asarray(x), lambda *_: ())
