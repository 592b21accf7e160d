"""Attention, and the fused layers that PyTorch's transformers use for inference."""

from functools import partial
from typing import Any

from tandem import functions as td
from tandem.compiler.ir.primitives import TensorType
from tandem.frontend.tensor import Tensor
from tandem.nn import functional
from tandem.nn.attention import attention_and_weights
from tandem.nn.functional import linear
from tandem.torch.operators.networks import pulled_back
from tandem.torch.table import UNREAD, operator

_BY_KEY = 1
"""The type of a mask that is [batch, key]."""


def _attended(query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: Any) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale, enable_gqa=True)


@operator("_scaled_dot_product_flash_attention_for_cpu")
def _attention(out: TensorType, query: Tensor, key: Tensor, value: Tensor, _: float, *options: Any) -> list[Any]:
    return [_attended(query, key, value, *options), UNREAD]


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(out: TensorType, cotangent: Tensor, *arguments: Any) -> list[Tensor]:
    return pulled_back(
        lambda *inputs: _attended(inputs[0], inputs[1], inputs[2], *arguments[6:]), cotangent, *arguments[:3]
    )


@operator("_native_multi_head_attention")
def _multi_head(out: TensorType, *arguments: Any) -> list[Tensor]:
    *inputs, width, heads, weight, bias, out_weight, out_bias, mask, _, averaged, mask_type = arguments
    projected = map(linear, inputs, td.split(weight, 3), td.split(bias, 3))
    query, key, value = (td.swapaxes(td.reshape(x, (*x.raw_shape[:2], heads, width // heads)), 1, 2) for x in projected)
    masks = [] if mask is None else [(mask[:, None, None] if mask_type == _BY_KEY else mask) == 0]
    result, weights = attention_and_weights(query, key, value, masks, is_causal=False)
    attended = linear(td.flatten(td.swapaxes(result, 1, 2), 2), out_weight, out_bias)
    return [attended, td.mean(weights, 1) if averaged else weights]


@operator("_transformer_encoder_layer_fwd")
def _encoder_layer(out: TensorType, x: Tensor, *arguments: Any) -> Tensor:
    (gelu, norm_first, eps), norms, dense = arguments[6:9], (arguments[9:11], arguments[11:13]), arguments[13:17]
    mask, mask_type = arguments[17:]

    def attend(x: Tensor) -> Tensor:
        return _multi_head(out, x, x, x, *arguments[:6], mask, False, False, mask_type)[0]

    def feed(x: Tensor) -> Tensor:
        return linear((td.gelu if gelu else td.relu)(linear(x, *dense[:2])), *dense[2:])

    for part, (weight, bias) in zip((attend, feed), norms, strict=True):
        normed = partial(td.layer_norm, weight=weight, bias=bias, eps=eps)
        x = x + part(normed(x)) if norm_first else normed(x + part(x))
    return x
