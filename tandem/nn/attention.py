"""Scaled dot-product attention, the multi-head layer around it, and the cache that decoding keeps."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from tandem import functions as F
from tandem.compiler.composites.attention import as_attention
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.graph import Node, post_order
from tandem.compiler.ir.primitives import Broadcast, Cast, Elementwise, Hint, Permute, Reshape, View, require
from tandem.compiler.ir.symbolic import Size
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.ir.unbacked import clamped, is_never_negative
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.tensor import Tensor, is_tracing
from tandem.functions.arithmetic import promoted, wide_matmul, widened
from tandem.functions.creation import TensorLike, as_size, build
from tandem.functions.sizes import as_symbolic, check, unbacked_size
from tandem.nn import init
from tandem.nn.layers import Linear, dropout, linear
from tandem.nn.module import Module

__all__ = ["KeyValueCache", "MultiheadAttention"]

Modifier: TypeAlias = Callable[[Tensor], Tensor]
"""A function of all the scores, or of all the weights."""

_FOUR_AXES = "score, mask and enable_gqa need tensors of [batch, head, position, feature]"


def default_scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(int(query.raw_shape[-1])) if scale is None else scale


def attention_logits(
    scores: Tensor, scale: float, masks: Iterable[Tensor], *, is_causal: bool, score_mod: Modifier | None = None
) -> Tensor:
    logits = scores * scale
    if score_mod:
        logits = F.broadcast_to(score_mod(logits), logits.raw_shape)
    if is_causal:
        masks = [*masks, F.tril(F.ones(logits.raw_shape[-2:], dtypes.bool_))]
    for mask in masks:
        require(mask.dtype in (dtypes.bool_, *dtypes.FLOATS), f"a mask is booleans or floats, not {mask.dtype}")
        if mask.dtype == dtypes.bool_:
            logits = F.where(mask, logits, -math.inf)
        else:
            logits = logits + _with_keys_last(mask).astype(logits.dtype)
    return logits


def _with_keys_last(bias: Tensor) -> Tensor:
    """Stores a bias that is made from a tensor with the heads last, as a table of relative positions gives them."""

    def sources(node: Node) -> tuple[Node, ...]:
        return node.inputs if isinstance(node.op, Elementwise | Cast | View) and node.dtype in dtypes.FLOATS else ()

    steps = post_order([bias.node], sources) if is_tracing() else []
    is_transposed = any(
        isinstance(x.op, Permute) and len(x.shape) > 2 and x.op.axes[-1] != len(x.shape) - 1 for x in steps
    )
    return build(Hint(stored=True), bias) if is_transposed else bias


def attention_and_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Iterable[Tensor],
    *,
    is_causal: bool,
    scale: float | None = None,
    score_mod: Modifier | None = None,
    weight_mod: Modifier = F.asarray,
) -> tuple[Tensor, Tensor]:
    """Returns the result, which is one `Attention` operator, and the weights, which are computed only if used.

    A boolean mask is true where a query may attend, and any other is added. A query with no key gives zeros.
    """
    query, key = promoted(query, key)
    scores = wide_matmul(query, key.mT)
    logits = attention_logits(scores, default_scale(query, scale), masks, is_causal=is_causal, score_mod=score_mod)
    wide, dtype = widened(logits)
    softmax = F.softmax(wide)
    weights = weight_mod(softmax.astype(query.dtype if query.dtype in dtypes.FLOATS else dtype))
    operands = promoted(weights, value)
    result = as_attention(scores.node, softmax.node, wide_matmul(*operands).node)
    return Tensor(result).astype(operands[0].dtype), weights


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    score: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], TensorLike] | None = None,
    mask: Callable[[Tensor, Tensor, Tensor, Tensor], TensorLike] | None = None,
) -> Tensor:
    """A boolean mask is true where a query may attend. With `enable_gqa` a head of keys serves several of queries.

    `score(scores, batch, head, query, key)` changes the scaled scores, and `mask(batch, head, query, key)` makes a
    mask. They are given positions, as integer tensors that broadcast against the scores.
    """
    functions = all(x is None or callable(x) for x in (score, mask))
    require(functions, "`score` and `mask` are functions; give an array as `attn_mask`")
    query, key, value = map(F.asarray, (query, key, value))
    masks = [] if attn_mask is None else [F.asarray(attn_mask)]
    needs_heads = enable_gqa or score or mask
    require(not needs_heads or query.ndim == key.ndim == value.ndim == 4, _FOUR_AXES)
    places = _positions(*query.raw_shape[:-1], key.raw_shape[-2]) if score or mask else []
    if mask:
        masks.append(F.asarray(mask(*places)))
    score_mod = (lambda scores: F.asarray(score(scores, *places))) if score else None
    if (
        not score
        and query.ndim == key.ndim == value.ndim == 4
        and query.raw_shape[1] == key.raw_shape[1] == value.raw_shape[1]
    ):
        (key, value), enable_gqa = without_repeated_heads(key, value), True
    options: Any = {"is_causal": is_causal, "scale": scale, "weight_mod": partial(dropout, p=dropout_p)}
    if enable_gqa:
        return grouped_query_attention(query, key, value, masks, score_mod=score_mod, **options)
    return attention_and_weights(query, key, value, masks, score_mod=score_mod, **options)[0]


def grouped_query_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Iterable[Tensor],
    *,
    score_mod: Modifier | None = None,
    **options: Any,
) -> Tensor:
    """Attention in which each head of keys serves a group of query heads. `options` are `attention_and_weights`'s."""
    if query.raw_shape[1] == key.raw_shape[1]:
        return attention_and_weights(query, key, value, masks, score_mod=score_mod, **options)[0]
    heads, groups = int(query.raw_shape[1]), int(key.raw_shape[1])
    require(groups > 0 and heads % groups == 0, f"{groups} heads of keys cannot serve {heads} of queries")
    query, key, value = (in_groups(x, groups) for x in (query, key, value))
    if score_mod:  # It may close over tensors that have an axis of all the heads, so the keys are repeated.
        query, key, value = (
            F.flatten(F.broadcast_to(x, (*query.raw_shape[:3], *x.raw_shape[3:])), 1, 2) for x in (query, key, value)
        )
        return attention_and_weights(query, key, value, masks, score_mod=score_mod, **options)[0]
    result, _ = attention_and_weights(query, key, value, [in_groups(x, groups) for x in masks], **options)
    return F.flatten(result, 1, 2)


def without_repeated_heads(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and the values as they were before a model repeated each head for its group of queries."""
    fewer = _unrepeated(key), _unrepeated(value)
    return fewer if fewer[0].raw_shape[1] == fewer[1].raw_shape[1] else (key, value)


def _unrepeated(x: Tensor) -> Tensor:
    """Undoes the `repeat_kv` of models with grouped queries, which would copy each head of keys."""
    if (
        not is_tracing()
        or not isinstance(x.node.op, Reshape)
        or not isinstance((wide := x.node.inputs[0]).op, Broadcast)
    ):
        return x
    (batch, _, *rest), source = x.raw_shape, Tensor(wide.inputs[0])
    repeats = (
        source.ndim == 5 and source.raw_shape == (batch, wide.shape[1], 1, *rest) and isinstance(x.raw_shape[1], int)
    )
    return F.squeeze(source, 2) if repeats and wide.shape[-2:] == x.raw_shape[-2:] and wide.shape[0] == batch else x


def _positions(*sizes: Size) -> list[Tensor]:
    ramps = (F.astype(F.arange(size), dtypes.int32) for size in sizes)
    return [F.reshape(x, (*[1] * i, sizes[i], *[1] * (len(sizes) - 1 - i))) for i, x in enumerate(ramps)]


def in_groups(x: Tensor, groups: int) -> Tensor:
    """Splits the axis of heads into groups, and heads within a group."""
    if x.ndim < 3:
        return x
    heads = x.raw_shape[-3]
    return F.reshape(x, (*x.raw_shape[:-3], *((1, 1) if heads == 1 else (groups, heads // groups)), *x.raw_shape[-2:]))


class KeyValueCache:
    """The keys and values of one attention layer, for up to `length` positions. It stays on the device."""

    def __init__(self, batch: Size, heads: int, length: Size, width: int, dtype: Any = dtypes.float32) -> None:
        batch, length = unwrap(batch), unwrap(length)
        self.keys, self.values = (F.zeros((batch, heads, length, width), dtype) for _ in range(2))

    @implicit_jit
    def attend(self, query: Tensor, key: Tensor, value: Tensor, start: TensorLike) -> Tensor:
        """Keeps keys and values, which are [batch, head, position, feature], as those from position `start` on.

        Each query attends to them up to its own position, and the work follows how many there are.
        """
        (batch, heads, room, width), count = self.keys.raw_shape, key.raw_shape[-2] if key.ndim > 1 else 1
        wanted = batch, heads, count, width
        require(
            key.raw_shape == value.raw_shape == wanted,
            f"this cache takes {list(wanted)}, not {key.type} and {value.type}",
        )
        given = F.asarray(start)
        start = as_symbolic(given) if isinstance(start, Tensor) else as_size(start)
        if start is None or not (is_never_negative(start) and is_never_negative(room - start - count)):
            check((given < 0) | (given + count > room), f"a position is outside a cache of length {room}")
            start = unbacked_size(given, clamped(room - count))
        end = start + count
        self.keys[:, :, start:end], self.values[:, :, start:end] = key, value
        mask = None if isinstance(count, int) and count == 1 else F.arange(end) <= F.arange(count)[:, None] + start
        return scaled_dot_product_attention(
            query, F.narrow(self.keys, 2, 0, end), F.narrow(self.values, 2, 0, end), mask
        )


class MultiheadAttention(Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        require(num_heads > 0 and embed_dim % num_heads == 0, f"{num_heads} heads do not divide a width of {embed_dim}")
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        packed = set(widths) == {embed_dim}
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else init.xavier_uniform_(init.filled(0, embed_dim, width)) for width in widths
        )
        self.in_proj_weight = init.xavier_uniform_(init.filled(0, 3 * embed_dim, embed_dim)) if packed else None
        self.in_proj_bias = init.filled(0, 3 * embed_dim) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike = None,
        need_weights: bool = True,
        attn_mask: TensorLike = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """A boolean mask is true where a query may not attend. `is_causal` needs no mask."""
        q, k, v = map(self._heads, self._projected(query, key, value))
        masks = []
        if attn_mask is not None:
            mask = F.asarray(attn_mask)
            masks.append(mask if mask.ndim == 2 else F.reshape(mask, (*q.raw_shape[:-1], k.raw_shape[-2])))
        if key_padding_mask is not None:
            masks.append(F.expand_dims(key_padding_mask, (-3, -2)))
        allowed = [~mask if mask.dtype == dtypes.bool_ else mask for mask in masks]
        drop = partial(dropout, p=self.dropout, training=self.training)
        attended, weights = attention_and_weights(q, k, v, allowed, is_causal=is_causal, weight_mod=drop)
        y = self.out_proj(F.flatten(F.moveaxis(attended, -2, self._time_axis(q.ndim - 1)), -2))
        return y, None if not need_weights else F.mean(weights, -3) if average_attn_weights else weights

    def _projected(self, query: TensorLike, key: TensorLike, value: TensorLike) -> Iterable[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return F.split(linear(query, packed, bias), 3, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else F.split(packed, 3)
        return map(linear, (query, key, value), weights, [None] * 3 if bias is None else F.split(bias, 3))

    def _time_axis(self, rank: int) -> int:
        return int(self.batch_first and rank == 3)

    def _heads(self, x: Tensor) -> Tensor:
        """Splits the features into heads, giving [batch, head, position, feature]."""
        require(x.ndim in (2, 3), f"attention takes a sequence of vectors or a batch of them, not {x.type}")
        split = F.reshape(x, (*x.raw_shape[:-1], self.num_heads, self.embed_dim // self.num_heads))
        return F.moveaxis(split, self._time_axis(x.ndim), -2)
