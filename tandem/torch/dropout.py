"""Dropout by multiply-shift hashing: an element's draw is the product of a seed for its row and one for its column.

An odd seed times independent ones gives independent products, so the draws of each row and of each column are
independent. A kernel finds one with a multiplication, so no mask is stored, nor saved for the backward pass.
"""

import math
from typing import Any, TypeVar

import torch

from tandem.frontend.tensor import Tensor

_AnyTensor = TypeVar("_AnyTensor", torch.Tensor, Tensor)


def draw_seeds(shape: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    return 2 * torch.randint(2**31 - 1, shape, dtype=torch.int32, device=device) + 1


def is_kept(of_rows: _AnyTensor, of_columns: _AnyTensor, probability: float) -> _AnyTensor:
    return of_rows * of_columns >= int(probability * 2**32) - 2**31


def native_dropout(x: torch.Tensor, probability: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False or probability in (0, 1):
        kept = torch.full_like(x, train is False or probability == 0, dtype=torch.bool)
        return x * kept, kept
    rows = math.prod(x.shape[:-1])
    seeds = draw_seeds((rows + math.prod(x.shape[-1:]),), x.device)
    kept = is_kept(seeds[:rows].view(*x.shape[:-1], 1), seeds[rows:], probability).view(x.shape)
    return x * kept * (1 / (1 - probability)), kept
