"""Tracing scopes, which record the outer tensors that a traced function reads and assigns, and its effects.

Each function that is traced, whether by `jit`, `grad` or a loop, has a scope, and each tensor belongs to the scope that
made it. A scope that reads an outer tensor gets an input for it, and one that assigns to it gets an output too. That
one rule gives closures, parameter updates, running statistics and random state to every kind of region.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from tandem.compiler.ir.control import results_of
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Input, MultiResult, require
from tandem.compiler.ir.symbolic import Symbol
from tandem.support.context import active_scope

if TYPE_CHECKING:
    from tandem.frontend.tensor import Tensor

MAX_DEPTH = 64
"""How deeply regions may nest. The compiler's passes recurse into them, and so does a device's C compiler."""


@dataclass
class Recording:
    """The state that all the scopes of one program share."""

    eager: bool = False
    """Whether the program runs once, now. Its NumPy arrays are then inputs, and not constants."""
    channels: list[Any] = field(default_factory=list)
    functions: dict[Hashable, Any] = field(default_factory=dict)
    values_read: set[Tensor] = field(default_factory=set)
    """The outer tensors whose values Python has read, which the trace therefore depends on."""
    sizes: dict[Symbol, int] = field(default_factory=dict)
    """Each dim that the user declared to `jit`, with its size in the call that is being traced."""
    names: Iterator[int] = field(default_factory=count)


class Scope:
    def __init__(self, parent: Scope | None, *, eager: bool = False, runs_once: bool = True) -> None:
        self.parent, self.runs_once, self.is_open = parent, runs_once, True
        self.recording: Recording = parent.recording if parent else Recording(eager)
        self.depth: int = parent.depth + 1 if parent else 0
        require(
            self.depth <= MAX_DEPTH,
            f"branches, loops, functions and gradients may nest at most {MAX_DEPTH} deep; "
            "choose among many arms with td.match, and write a recursion as a loop",
        )
        self.always_runs: bool = runs_once and (parent is None or parent.always_runs)
        self.is_differentiated: bool = parent.is_differentiated if parent else False
        self.captured: dict[Tensor, Node] = {}
        self.written: dict[Tensor, Node] = {}
        self.effects: list[Node] = []
        self.origins: dict[Node, Tensor] = {}
        """The outer tensor that each input stands for, where Python may read its value."""
        self.memo: dict[Hashable, Any] = {}

    def read(self, tensor: Tensor) -> Node:
        if tensor not in self.captured:
            self.captured[tensor] = node = apply(Input("captured", tensor.type))
            if self.runs_once:
                self.origins[node] = tensor
        return self.written.get(tensor) or self.captured[tensor]

    def write(self, tensor: Tensor, node: Node) -> None:
        self.read(tensor)
        self.written[tensor] = node

    def perform(self, op: MultiResult, *operands: Node) -> list[Node]:
        """Adds an operation with several results to the graph, and records it if it has an effect."""
        node = apply(op, *operands)
        if op.has_effect:
            self.effects.append(node)
        return results_of(node)


current_scope: Callable[[], Scope | None] = active_scope.get


def open_scope() -> Scope:
    scope = current_scope()
    assert scope is not None
    return scope


@contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    token = active_scope.set(scope)
    try:
        yield
    finally:
        active_scope.reset(token)
