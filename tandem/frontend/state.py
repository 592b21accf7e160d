"""Reads and assigns named tensors atomically, for `state_dict` and `load_state_dict`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tandem.backends.protocol import AnyArray
from tandem.compiler.ir.signature import Port
from tandem.compiler.ir.symint import unwrap
from tandem.errors import InputError
from tandem.frontend.tensor import Tensor, is_tracing
from tandem.runtime.runner import fit, host_array
from tandem.support.transactions import STATE_LOCK, Change, Transaction, commit


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors' values, all as they are at one moment."""
    with STATE_LOCK:
        return {name: x.copy() for name, x in tensors.items()}


def assign_all(
    tensors: Mapping[str, Tensor],
    values: Mapping[str, Any],
    what: str,
    *,
    strict: bool = True,
    also: Sequence[Change] = (),
) -> None:
    """Assigns to the tensors, and makes the changes in `also`, in one commit.

    Without `strict`, names that only one side has are passed over.
    """
    problems = []
    if strict:
        problems += [f"{name!r} is missing" for name in tensors if name not in values]
        problems += [f"there is no {name!r}" for name in values if name not in tensors]
    arrays: dict[Tensor, AnyArray] = {}
    for name in (name for name in tensors if name in values):
        tensor, value = tensors[name], values[name]
        value = value if isinstance(value, Tensor) else host_array(value, repr(name)).copy()
        if unwrap(value.shape) != tensor.raw_shape:
            problems.append(f"{name!r} has shape {list(value.shape)}, not {list(tensor.shape)}")
        elif not is_tracing():
            array = value.realize() if isinstance(value, Tensor) else value
            arrays[tensor] = fit(array, Port(name, tensor.dtype, tensor.raw_shape))
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(f"cannot load {what}: {'; '.join(problems[:5])}{more}")
    if is_tracing():
        for name in (name for name in tensors if name in values):
            tensors[name].assign(values[name])
        commit(also)
    else:
        changes = [tensor.change_to(array, tensor.named_device) for tensor, array in arrays.items()]
        Transaction(arrays).run(lambda: commit([*changes, *also]))
