"""The table of vector-Jacobian products (VJPs), to which each operator adds its gradient rule.

A rule takes the operator, its node and the cotangent of the node's value. It gives one gradient for each operand, or
None where that is zero. The gradient of a 16-bit tensor is kept in float32. The rule of an operator with several
results takes a cotangent for each, or None where that is zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Primitive

Gradients: TypeAlias = Sequence[Node | None]
Rule = TypeVar("Rule", bound=Callable[..., Gradients])

RULES: dict[type[Primitive], Callable[[Any, Node, Any], Gradients]] = {}


def vjp(kind: type[Primitive]) -> Callable[[Rule], Rule]:
    """Registers the decorated function as the gradient rule of an operator."""

    def register(rule: Rule) -> Rule:
        RULES[kind] = rule
        return rule

    return register
