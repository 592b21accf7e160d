"""Keeps `scaled_dot_product_attention` whole under `torch.compile`, as a custom operator with its own backward.

Otherwise PyTorch traces either a vendor's kernel or the math, and the math saves all the weights for the backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch._C import DispatchKey
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tandem import functions as td
from tandem.compiler.composites.softmax import LogSumExp
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import TensorType
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import wide_matmul
from tandem.functions.creation import build
from tandem.nn.attention import attention_logits, default_scale, in_groups, without_repeated_heads
from tandem.torch.dropout import draw_seeds, is_kept
from tandem.torch.operators.networks import pulled_back
from tandem.torch.table import operator

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, float dropout, bool causal, float? scale"
)
"""Dropout's `seeds` are one for each of a head's queries, and then for each of its keys."""
_SAVED = "Tensor cotangent, Tensor result, Tensor statistics, bool learns_mask"

torch.library.define("tandem::attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)")
torch.library.define("tandem::attention_backward", f"({_ARGUMENTS}, {_SAVED}) -> Tensor[]")


@contextmanager
def keeping_attention_whole(*, on_gpu: bool) -> Iterator[None]:
    """Inside, PyTorch traces attention as the custom operator. On a CPU, without dropout, it has a whole one itself."""
    aten, key = torch.ops.aten.scaled_dot_product_attention.default, DispatchKey.CompositeImplicitAutograd

    def traced(*args: Any, **kwargs: Any) -> Any:
        result = _as_custom_operator(on_gpu, *args, **kwargs)
        return aten._op_dk(key, *args, **kwargs) if result is None else result

    saved = dict(aten.py_kernels)
    aten.py_kernels[key] = traced
    aten._dispatch_cache.clear()
    try:
        yield
    finally:
        aten.py_kernels = saved
        aten._dispatch_cache.clear()


def _as_custom_operator(
    on_gpu: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """None for a call that is left to PyTorch, as one whose batch axes broadcast is."""
    if not (on_gpu or dropout_p) or dropout_p >= 1 or not query.ndim == key.ndim == value.ndim == 4:
        return None
    same_heads = key.shape[1] == value.shape[1] and (enable_gqa or query.shape[1] == key.shape[1])
    if not (same_heads and query.shape[0] == key.shape[0] == value.shape[0]):
        return None
    shape = (*query.shape[:2], query.shape[2] + key.shape[2])
    seeds = draw_seeds(shape, query.device) if dropout_p else None
    return torch.ops.tandem.attention(query, key, value, attn_mask, seeds, dropout_p, is_causal, scale)[0]


def _results_like(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, *_: Any) -> Any:
    """The result is laid out as the query is. A mask of floats may be huge, so the log-sum-exp then has two terms."""
    (batch, heads, queries), terms = query.shape[:3], 2 if mask is not None and mask.is_floating_point() else 1
    statistics = query.new_empty((batch, heads, terms, queries), dtype=torch.promote_types(query.dtype, torch.float32))
    if not statically_known_true(query.stride(1) < query.stride(2)):
        return query.new_empty((batch, heads, queries, value.shape[-1])), statistics
    return query.new_empty((batch, queries, heads, value.shape[-1])).transpose(1, 2), statistics


def _gradients_like(*arguments: Any) -> list[torch.Tensor]:
    return [x.new_empty(unwrap(x.shape)) for x in arguments[: 4 if arguments[-1] else 3]]


def _save(ctx: Any, inputs: Any, output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _backward(ctx: Any, cotangent: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    """The query, the key and the value get gradients, and so does a mask that is a learned bias."""
    arguments, outputs = (*ctx.saved_tensors[:5], *ctx.options), ctx.saved_tensors[5:]
    gradients = torch.ops.tandem.attention_backward(*arguments, cotangent, *outputs, ctx.needs_input_grad[3])
    return *gradients, *(None for _ in arguments[len(gradients) :])


torch.library.register_fake("tandem::attention", _results_like)
torch.library.register_fake("tandem::attention_backward", _gradients_like)
torch.library.register_autograd("tandem::attention", _backward, setup_context=_save)


class _Heads:
    """Attention's operands, with the heads in groups if the keys have fewer than the queries."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> None:
        mask, self._seeds, self._dropout, causal, scale = options
        self._groups = None if key.raw_shape[1] == query.raw_shape[1] else int(key.raw_shape[1])
        self.query, self.scale = self.split(query), default_scale(query, scale)
        self.key, self.value = (
            td.broadcast_to(self.split(x), (*self.query.raw_shape[:-2], *x.raw_shape[2:])) for x in (key, value)
        )
        masks = [] if mask is None else [self.split(mask)]
        self.logits = attention_logits(wide_matmul(self.query, self.key.mT), self.scale, masks, is_causal=causal)

    def split(self, x: Tensor) -> Tensor:
        return in_groups(x, self._groups) if self._groups else x

    def joined(self, x: Tensor) -> Tensor:
        return td.flatten(x, 1, 2) if self._groups else x

    def summed(self, x: Tensor) -> Tensor:
        return td.sum(x, 2) if self._groups else x

    def dropped(self, weights: Tensor) -> Tensor:
        if self._seeds is None:
            return weights
        seeds, queries = self.split(self._seeds[:, :, None]), self.query.raw_shape[-2]
        kept = is_kept(seeds[..., :queries].mT, seeds[..., queries:], self._dropout)
        return td.where(kept, weights * (1 / (1 - self._dropout)), 0)


@operator("tandem::attention")
def _attention(out: TensorType, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> list[Tensor]:
    heads, mask = _Heads(query, *without_repeated_heads(key, value), *options), options[0]
    weights = heads.dropped(td.softmax(heads.logits)).astype(value.dtype)
    terms = 2 if mask is not None and mask.dtype in dtypes.FLOATS else 1
    statistics = build(LogSumExp(heads.logits.ndim - 1, terms=terms), heads.logits)
    return [heads.joined(wide_matmul(weights, heads.value).astype(value.dtype)), heads.joined(statistics)]


@operator("tandem::attention_backward")
def _attention_backward(out: TensorType, *arguments: Any) -> list[Tensor]:
    """Computes the weights again from their log-sum-exp, and `rowsum(dP * P)` as `rowsum(dO * O)`."""
    *forward, learns_mask = arguments
    heads, mask, dtype = _Heads(*forward[:-3]), forward[3], forward[0].dtype
    cotangent, result, statistics = map(heads.split, forward[-3:])
    terms = (statistics[..., i, :, None] for i in range(int(statistics.raw_shape[-2])))
    weights, wide = td.exp(reduce(td.subtract, terms, heads.logits)), statistics.dtype
    if learns_mask:  # Then both matrices are stored.
        weights = weights.astype(dtype).astype(wide)
    expectation = td.sum(cotangent.astype(wide) * result.astype(wide), -1, keepdims=True)
    slopes = (weights * (heads.dropped(wide_matmul(cotangent, heads.value.mT)) - expectation)).astype(dtype)
    gradients = [
        heads.joined((wide_matmul(slopes, heads.key) * heads.scale).astype(dtype)),
        heads.summed(wide_matmul(slopes.mT, heads.query) * heads.scale),
        heads.summed(wide_matmul(heads.dropped(weights).astype(dtype).mT, cotangent)),
    ]
    if learns_mask:
        slopes = heads.joined(slopes)
        gradients += pulled_back(lambda bias: td.broadcast_to(bias, slopes.raw_shape), slopes, mask.astype(wide))
    return gradients
