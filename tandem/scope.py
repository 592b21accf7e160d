"""What is noted while Python code builds a graph: the outer tensors that it reads and assigns, and its effects.

Each function that is traced, whether by `jit`, `grad` or a loop, has a scope, and each tensor belongs to the scope that
made it. A scope that reads an outer tensor gets an input for it, and one that assigns to it gets an output too. That
one rule gives closures, parameter updates, running statistics and random state to every kind of region.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, TypeAlias

from tandem.compiler.control import results_of
from tandem.compiler.graph import Node, apply
from tandem.compiler.primitives import Compound, Input

if TYPE_CHECKING:
    from tandem.tensor import Tensor

Reading: TypeAlias = Callable[[], Sequence[object]]
"""Gives Python values that a trace depends on. The trace is good while they stay the same."""


@dataclass
class Recording:
    """What the scopes of one program share."""

    eager: bool = False
    """Whether the program runs once, now. Its NumPy arrays are then inputs, and not constants."""
    channels: list[Any] = field(default_factory=list)
    functions: dict[Hashable, Any] = field(default_factory=dict)
    names: Iterator[int] = field(default_factory=count)


class Scope:
    def __init__(self, parent: Scope | None, *, eager: bool = False, runs_once: bool = True) -> None:
        self.parent, self.runs_once, self.is_open = parent, runs_once, True
        self.recording: Recording = parent.recording if parent else Recording(eager)
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_differentiated: bool = parent.is_differentiated if parent else False
        self.captured: dict[Tensor, Node] = {}
        self.written: dict[Tensor, Node] = {}
        self.effects: list[Node] = []
        self.origins: dict[Node, Tensor] = {}
        """The outer tensor that each input stands for, where Python may read its value."""
        self.readings: dict[object, Reading] = {}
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

    def perform(self, op: Compound, *operands: Node) -> list[Node]:
        node = apply(op, *operands)
        if op.has_effect:
            self.effects.append(node)
        return results_of(node)


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current_scope = _current.get


def open_scope() -> Scope:
    scope = current_scope()
    assert scope is not None
    return scope


@contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


def depend_on(owner: object, reading: Reading) -> None:
    """Has the function that is being traced, if any, traced again once these values change."""
    if scope := current_scope():
        scope.readings[owner] = reading
