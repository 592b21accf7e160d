"""The operators that users add, and the error for those that a model needs and nobody has."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symint import with_symints
from tandem.errors import ModelError

Function = TypeVar("Function", bound=Callable[..., Any])

REGISTERED: dict[str, Callable[..., Any]] = {}
_NODES_SHOWN = 100


def register_operator(name: str) -> Callable[[Function], Function]:
    """A decorator that makes a function of tensors the meaning of an operator, even of one that Tandem has.

    For ONNX the name is `domain.Type`, or `Type` in the standard's domain, and the function takes the node's inputs and
    then its attributes by name. For PyTorch it is `namespace::name`, and the function takes the operator's arguments.
    One that PyTorch always writes out as others, as it does `aten::linear`, never reaches Tandem. For TFLite it is
    the schema's name or a custom operator's, and the function takes the inputs, and any custom `options` as bytes.
    """
    require(isinstance(name, str), "register_operator takes the operator's name, and gives a decorator")

    def register(function: Function) -> Function:
        REGISTERED[name] = with_symints(function)
        return function

    return register


def refuse_missing(uses: Iterable[tuple[str, str]]) -> None:
    """Raises an error that lists the nodes that cannot be imported, given the operator and the name of each."""
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    for operator, node in uses:
        missing[operator][repr(node)] = None
    rows = (
        f"\n  {name}: {', '.join([*nodes][:_NODES_SHOWN])}"
        + (f" and {len(nodes) - _NODES_SHOWN} more" if len(nodes) > _NODES_SHOWN else "")
        for name, nodes in sorted(missing.items())
    )
    if missing:
        raise ModelError(
            f"the model uses operators that Tandem does not support, in these nodes:{''.join(rows)}\n"
            "td.register_operator adds one"
        )
