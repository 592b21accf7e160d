"""Keeps `scaled_dot_product_attention` whole under `torch.compile`, as a custom operator with its own backward.

Otherwise PyTorch traces either a vendor's kernel or the math, and the math saves all the weights for the backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey

from tandem import functions as td
from tandem.compiler.ir.primitives import TensorType
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.nn.attention import grouped_query_attention, without_repeated_heads
from tandem.torch.operators.networks import pulled_back
from tandem.torch.table import operator

_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? kept, float gain, bool causal, float? scale"
"""`kept` is dropout's mask, and `gain` its factor for the weights that it keeps."""

torch.library.define("tandem::attention", f"({_ARGUMENTS}) -> Tensor")
torch.library.define("tandem::attention_backward", f"(Tensor cotangent, int count, {_ARGUMENTS}) -> Tensor[]")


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
    kept = torch.rand(*query.shape[:-1], key.shape[-2], device=query.device) >= dropout_p if dropout_p else None
    return torch.ops.tandem.attention(query, key, value, attn_mask, kept, 1 / (1 - dropout_p), is_causal, scale)


def _result_like(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def _gradients_like(cotangent: torch.Tensor, count: int, *arguments: Any) -> list[torch.Tensor]:
    return [x.new_empty(unwrap(x.shape)) for x in arguments[:count]]


def _save_arguments(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """The query, the key and the value get gradients, and so does a mask that is a learned bias."""
    arguments, count = (*ctx.saved_tensors, *ctx.options), 4 if ctx.needs_input_grad[3] else 3
    return *torch.ops.tandem.attention_backward(cotangent, count, *arguments), *(None for _ in arguments[count:])


torch.library.register_fake("tandem::attention", _result_like)
torch.library.register_fake("tandem::attention_backward", _gradients_like)
torch.library.register_autograd("tandem::attention", _backward, setup_context=_save_arguments)


@operator("tandem::attention")
def _attention(out: TensorType, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return _attended(query, *without_repeated_heads(key, value), *options)


def _attended(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    mask, kept, gain, causal, scale = options

    def dropout(weights: Tensor) -> Tensor:
        return weights if kept is None else td.where(td.reshape(kept, weights.raw_shape), weights * gain, 0)

    masks = [] if mask is None else [mask]
    return grouped_query_attention(query, key, value, masks, is_causal=causal, scale=scale, weight_mod=dropout)


@operator("tandem::attention_backward")
def _attention_backward(out: TensorType, cotangent: Tensor, count: int, *arguments: Any) -> list[Tensor]:
    return pulled_back(lambda *inputs: _attended(*inputs, *arguments[count:]), cotangent, *arguments[:count])
