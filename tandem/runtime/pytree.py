"""Pytrees: tensors nested in tuples, lists and dicts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tandem.compiler.ir.symbolic import Expr, Question
from tandem.compiler.ir.symint import SymInt, unwrap
from tandem.errors import InputError

Path: TypeAlias = tuple[Hashable, ...]
"""The keys and positions that lead to a leaf."""


@dataclass(frozen=True)
class _Leaf:
    position: int


def is_tensor(value: Any) -> bool:
    return isinstance(value, list | float | Expr | SymInt | Question) or hasattr(value, "__array__")


def is_number(value: Any) -> bool:
    return isinstance(value, int) or is_tensor(value)


def map_tree(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """Replaces each leaf by `function(path, leaf)`. A list of numbers is one leaf."""
    if isinstance(tree, Mapping):
        return {key: map_tree(function, value, (*path, key)) for key, value in tree.items()}
    if isinstance(tree, tuple | list) and not _is_list_of_numbers(tree):
        items = [map_tree(function, item, (*path, i)) for i, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(path, tree)


def _is_list_of_numbers(tree: Any) -> bool:
    return isinstance(tree, list) and all(
        isinstance(x, int | float | np.number) or _is_list_of_numbers(x) for x in tree
    )


def flatten(tree: Any, wanted: Callable[[Any], bool] = is_tensor) -> tuple[dict[Path, Any], Any]:
    """Returns the wanted leaves by path, and the tree's structure, which has placeholders in their places."""
    leaves: dict[Path, Any] = {}

    def take(path: Path, value: Any) -> Any:
        if not wanted(value):
            return value
        leaves[path] = value
        return _Leaf(len(leaves) - 1)

    return leaves, map_tree(take, tree)


def unflatten(structure: Any, leaves: Sequence[Any]) -> Any:
    """Puts leaves into a structure's placeholders."""
    return map_tree(lambda path, leaf: leaves[leaf.position] if isinstance(leaf, _Leaf) else leaf, structure)


def unwrap_leaves(tree: Any) -> Any:
    """Replaces each `SymInt` by its expression, as in the `dims` that a user gives."""
    return map_tree(lambda path, leaf: unwrap(leaf), tree)


def name_of(path: Path) -> str:
    return ".".join("tensor" if hasattr(key, "__array__") else str(key) for key in path)


def hashable(structure: Any) -> Hashable:
    """Returns a key for a structure.

    A tensor counts by its id, so whoever keeps the key must keep the structure too.
    """
    if isinstance(structure, dict):
        return dict, tuple((hashable(key), hashable(value)) for key, value in structure.items())
    if isinstance(structure, tuple | list):
        return type(structure), tuple(map(hashable, structure))
    if not isinstance(structure, Hashable):
        raise InputError(f"an argument of type {type(structure).__name__} is neither an array nor a hashable constant")
    return type(structure), id(structure) if hasattr(structure, "__array__") else structure


def constants(structure: Any) -> dict[Path, Any]:
    """Returns the leaves that `flatten` left in the structure."""
    return flatten(structure, lambda leaf: not isinstance(leaf, _Leaf))[0]
