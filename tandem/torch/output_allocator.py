"""Allocates a graph's outputs from PyTorch's allocator, with one block for all those that live equally long.

Hundreds of allocations would take the host milliseconds. They would also seldom all come out at the same addresses
again, and each change costs an update of the CUDA graph.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch._C._dynamo.guards import _empty_strided_cuda, _reinterpret_tensor  # type: ignore[attr-defined]

Kind: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""The shape, the strides and the type of a dense tensor."""
_BLOCK_ALIGNMENT = 512
"""That of PyTorch's own allocations."""


class OutputAllocator:
    def __init__(self, kinds: Sequence[Kind], lifetimes: Sequence[str | None]) -> None:
        """An output with no lifetime is the user's, and has an allocation of its own."""
        sizes, numbers = Counter[tuple[str, torch.dtype]](), dict[tuple[str, torch.dtype], int]()
        self._alone: list[tuple[int, Kind]] = []
        self._parts: list[tuple[int, tuple[int, ...], tuple[int, ...], int]] = []
        for position, (kind, lifetime) in enumerate(zip(kinds, lifetimes, strict=True)):
            shape, strides, dtype = kind
            if lifetime is None:
                self._alone.append((position, kind))
                continue
            key, step = (lifetime, dtype), _BLOCK_ALIGNMENT // dtype.itemsize
            self._parts.append((numbers.setdefault(key, len(numbers)), shape, strides, sizes[key]))
            sizes[key] += -(-math.prod(shape) // step) * step
        self._blocks = [((sizes[key],), (1,), key[1]) for key in numbers]

    def __call__(self) -> list[torch.Tensor]:
        blocks = [_empty_strided_cuda(*kind) for kind in self._blocks]
        outputs = [_reinterpret_tensor(blocks[i], shape, strides, start) for i, shape, strides, start in self._parts]
        for position, kind in self._alone:
            outputs.insert(position, _empty_strided_cuda(*kind))
        return outputs
