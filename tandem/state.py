"""Giving named tensors new values: all of them, or none."""

from collections.abc import Mapping
from typing import Any

from tandem.backends.protocol import Stored
from tandem.compiler.signature import Port
from tandem.errors import InputError
from tandem.runner import fit, host_array
from tandem.tensor import Tensor, is_tracing


def assign_all(tensors: Mapping[str, Tensor], values: Mapping[str, Any], what: str, *, strict: bool = True) -> None:
    """Without `strict`, names that only one side has are passed over."""
    problems = [f"{name!r} is missing" for name in tensors if name not in values]
    problems += [f"there is no {name!r}" for name in values if name not in tensors]
    problems = problems if strict else []
    arrays: dict[Tensor, Stored] = {}
    for name in (name for name in tensors if name in values):
        tensor, value = tensors[name], values[name]
        value = value if isinstance(value, Tensor) else host_array(value, repr(name)).copy()
        if value.shape != tensor.shape:
            problems.append(f"{name!r} has shape {list(value.shape)}, not {list(tensor.shape)}")
        elif not is_tracing():
            array = value.stored() if isinstance(value, Tensor) else value
            arrays[tensor] = fit(array, Port(name, tensor.dtype, tensor.shape))
    if problems:
        more = f"; and {len(problems) - 5} more" * (len(problems) > 5)
        raise InputError(f"cannot load {what}: {'; '.join(problems[:5])}{more}")
    for name in (name for name in tensors if name in values):
        if is_tracing():
            tensors[name].assign(values[name])
        else:
            tensors[name].keep(arrays[tensors[name]], tensors[name].named_device)
