"""The public forms of the functions that give a view in NumPy or PyTorch.

Here a view is a value of its own, so a write to it would not reach its base. These forms note the base, and such a
write is then refused.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tandem import functions as F
from tandem.frontend.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

__all__ = [
    "broadcast_to",
    "expand_dims",
    "flatten",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "narrow",
    "permute_dims",
    "reshape",
    "split",
    "squeeze",
    "stop_gradient",
    "swapaxes",
    "transpose",
    "unstack",
]


def _viewing(function: Function) -> Function:
    @functools.wraps(function)
    def view(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(x, *args, **kwargs)
        if isinstance(x, Tensor):
            for piece in [result] if isinstance(result, Tensor) else result:
                piece.as_view_of(x)
        return result

    return cast(Function, view)


broadcast_to = _viewing(F.broadcast_to)
expand_dims = _viewing(F.expand_dims)
flatten = _viewing(F.flatten)
flip = _viewing(F.flip)
matrix_transpose = _viewing(F.matrix_transpose)
moveaxis = _viewing(F.moveaxis)
narrow = _viewing(F.narrow)
permute_dims = _viewing(F.permute_dims)
reshape = _viewing(F.reshape)
split = _viewing(F.split)
squeeze = _viewing(F.squeeze)
stop_gradient = _viewing(F.stop_gradient)
swapaxes = _viewing(F.swapaxes)
transpose = _viewing(F.transpose)
unstack = _viewing(F.unstack)
