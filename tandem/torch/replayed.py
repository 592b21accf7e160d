"""The cheap call of a graph whose tensors are all on the GPU that runs it: allocate the outputs, and replay it."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from threading import RLock
from weakref import WeakValueDictionary

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from tandem.backends.cuda.caller_stream import StreamCall
from tandem.backends.gpu.plan import Plan
from tandem.backends.gpu.runtime import DeviceProgram
from tandem.torch.exchange import ALIGNMENT, dense
from tandem.torch.output_allocator import OutputAllocator
from tandem.torch.values import TORCH_TYPES, inverse_order

_ADDRESS, _STRIDES = torch.Tensor.data_ptr, torch.Tensor.stride
_LOCK = RLock()
"""This keeps the launches of one call together, since they share an arena with those of other threads."""


class _Arena:
    """The memory for the intermediates of all graphs on one stream. It only grows, and is freed with the last graph."""

    def __init__(self) -> None:
        self.size = self.address = 0

    def grow(self, size: int) -> None:
        self._memory = None  # Its bytes may be needed for the larger one.
        self._memory = _empty_strided_cuda((size,), (1,), torch.uint8)
        self.size, self.address = size, self._memory.data_ptr()


_arenas = WeakValueDictionary[tuple[int, int], _Arena]()


class ReplayedGraph:
    """A program at fixed sizes, which runs on PyTorch's current stream.

    `orders` has the order in memory of the axes of each tensor that it takes, and then of each that it gives. Its first
    `unread` inputs have no tensor. Dynamo guards the strides of a forward graph's inputs, so only a backward one checks
    them. That reads the indices which its forward graph has checked, so it does not wait for its own checks.
    """

    def __init__(
        self,
        program: DeviceProgram,
        plan: Plan,
        gpu: int,
        orders: Sequence[list[int]],
        lifetimes: Sequence[str | None],
        unread: int,
        *,
        is_backward: bool,
    ) -> None:
        self._call, self._gpu = StreamCall(program, plan, defers_errors=is_backward), gpu
        self._arena_bytes, self._unread, self._is_backward = plan.stats.arena_bytes, (0,) * unread, is_backward
        self._orders, self._arenas = orders[: len(orders) - len(plan.output_shapes)], dict[int, _Arena]()
        outputs = zip(plan.output_shapes, orders[len(self._orders) :], program.signature.outputs, strict=True)
        kinds = [(*_layout(shape, order), TORCH_TYPES[port.dtype]) for shape, order, port in outputs]
        self._new_outputs = OutputAllocator(kinds, lifetimes)
        self._strides: list[tuple[int, ...]] | None = None
        self._copied: list[int] = []
        """With those strides, these inputs are not dense in their order."""

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if torch._C._cuda_getDevice() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(tensors)
        with _LOCK:
            inputs, stream = self._addresses(tensors), torch._C._cuda_getCurrentRawStream(self._gpu)
            if not (arena := self._arenas.get(stream)):
                arena = self._arenas[stream] = _arenas.setdefault((self._gpu, stream), _Arena())
            if arena.size < self._arena_bytes:
                arena.grow(self._arena_bytes)
            outputs = self._new_outputs()
            self._call(arena.address, (*self._unread, *inputs, *map(_ADDRESS, outputs)), stream)
        return outputs

    def _addresses(self, tensors: list[torch.Tensor]) -> list[int]:
        """Returns the inputs' addresses, after it has replaced in the list those that are not dense and aligned."""
        if (self._strides is None or self._is_backward) and (strides := list(map(_STRIDES, tensors))) != self._strides:
            pairs = enumerate(zip(tensors, self._orders, strict=True))
            self._strides = strides
            self._copied = [i for i, (x, order) in pairs if not x.permute(order).is_contiguous()]
        for i in self._copied:
            tensors[i] = dense(tensors[i].permute(self._orders[i]))
        addresses = list(map(_ADDRESS, tensors))
        if reduce(or_, addresses, 0) % ALIGNMENT:
            tensors[:] = (x.clone() if x.data_ptr() % ALIGNMENT else x for x in tensors)
            return list(map(_ADDRESS, tensors))
        return addresses


def _layout(stored: tuple[int, ...], order: list[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shape and the strides of a tensor whose axes, in this order, are row-major with the stored shape."""
    tensor = torch.empty(stored, device="meta").permute(inverse_order(order))
    return tuple(tensor.shape), tensor.stride()
