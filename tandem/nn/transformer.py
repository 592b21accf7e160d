"""Transformer encoders and decoders."""

import copy
import math
from collections.abc import Callable
from typing import Any

from tandem import functions as F
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.nn import init
from tandem.nn.attention import MultiheadAttention
from tandem.nn.layers import Dropout, Linear, as_operand
from tandem.nn.module import Module, ModuleList
from tandem.nn.normalization import LayerNorm

__all__ = [
    "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder", "TransformerEncoderLayer",
]  # fmt: skip

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


class _Layer(Module):
    """A transformer layer: one or two attention blocks and a feed-forward one, each with a residual and a norm."""

    attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        known = callable(activation) or activation in _ACTIVATIONS
        require(known, f"activation is 'relu', 'gelu' or a function, not {activation!r}")
        self.activation, self.norm_first = activation if callable(activation) else _ACTIVATIONS[activation], norm_first
        for name in self.attentions:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first))
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias), Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        for i in range(1, len(self.attentions) + 2):
            setattr(self, f"norm{i}", LayerNorm(d_model, layer_norm_eps, bias=bias))
            setattr(self, f"dropout{i}", Dropout(dropout))

    def _blocks(self, x: TensorLike, *attentions: Callable[[Tensor], Tensor]) -> Tensor:
        y = as_operand(x, self.linear1.weight)
        for i, block in enumerate((*attentions, self._feed_forward), 1):
            norm, drop = getattr(self, f"norm{i}"), getattr(self, f"dropout{i}")
            y = y + drop(block(norm(y))) if self.norm_first else norm(y + drop(block(y)))
        return y

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    attention: Module, memory: TensorLike, mask: TensorLike, padding: TensorLike, is_causal: bool | None
) -> Callable[[Tensor], Tensor]:
    def attend(x: Tensor) -> Any:
        source = x if memory is None else memory
        return attention(x, source, source, padding, False, mask, is_causal=bool(is_causal))[0]

    return attend


class TransformerEncoderLayer(_Layer):
    attentions = ("self_attn",)
    self_attn: MultiheadAttention

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike = None,
        src_key_padding_mask: TensorLike = None,
        is_causal: bool = False,
    ) -> Tensor:
        return self._blocks(src, _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal))


class TransformerDecoderLayer(_Layer):
    attentions = ("self_attn", "multihead_attn")
    self_attn: MultiheadAttention
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike = None,
        memory_mask: TensorLike = None,
        tgt_key_padding_mask: TensorLike = None,
        memory_key_padding_mask: TensorLike = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._blocks(
            tgt,
            _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )


class _Stack(Module):
    """A stack of copies of one layer, which start with equal weights."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers, self.norm = ModuleList(copy.deepcopy(layer) for _ in range(num_layers)), norm

    def _through(self, x: TensorLike, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: TensorLike, mask: TensorLike = None, src_key_padding_mask: TensorLike = None, is_causal: bool = False
    ) -> Any:
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: TensorLike, memory: TensorLike, *masks: Any, **options: Any) -> Any:
        """Runs the layers in turn, giving each the same further arguments."""
        return self._through(tgt, memory, *masks, **options)


class Transformer(Module):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        *,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        settings = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        norms = [LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2)]
        self.encoder = TransformerEncoder(TransformerEncoderLayer(*settings), num_encoder_layers, norms[0])
        self.decoder = TransformerDecoder(TransformerDecoderLayer(*settings), num_decoder_layers, norms[1])
        for weight in self.parameters():
            if weight.ndim > 1:
                init.xavier_uniform_(weight)

    def forward(
        self,
        src: TensorLike,
        tgt: TensorLike,
        src_mask: TensorLike = None,
        tgt_mask: TensorLike = None,
        memory_mask: TensorLike = None,
        src_key_padding_mask: TensorLike = None,
        tgt_key_padding_mask: TensorLike = None,
        memory_key_padding_mask: TensorLike = None,
        src_is_causal: bool = False,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: Size) -> Tensor:
        sz = unwrap(sz)
        return F.triu(F.full((sz, sz), -math.inf), 1)
