"""Reads frozen records back from JSON, by their type annotations, so that nothing is unpickled."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

_field_types = cache(get_type_hints)


def from_json(kind: Any, value: Any, readers: Mapping[Any, Callable[[Any], Any]]) -> Any:
    """Converts a JSON value to a dataclass, a tuple or an enumeration. `readers` convert other types, at any depth.

    A value of the wrong form raises LookupError, TypeError or ValueError.
    """
    if kind in readers:
        return readers[kind](value)
    if isinstance(kind, type) and is_dataclass(kind):
        types = _field_types(kind)
        return kind(**{name: from_json(types[name], item, readers) for name, item in dict(value).items()})
    if get_origin(kind) is tuple:
        kinds = get_args(kind)
        if kinds[-1] is Ellipsis:
            kinds = kinds[:1] * len(value)
        return tuple(from_json(x, item, readers) for x, item in zip(kinds, value, strict=True))
    return kind[value] if isinstance(kind, type) and issubclass(kind, Enum) else value
