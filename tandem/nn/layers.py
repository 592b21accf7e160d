"""Linear layers, lookups, dropout, padding and activations."""

from collections.abc import Sequence

from tandem import functions as F
from tandem import random
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.functions.indexing import checked
from tandem.functions.shape_guards import with_shape
from tandem.nn import init
from tandem.nn.module import Module, Stateless

__all__ = [
    "ELU", "GELU", "SELU", "Dropout", "Embedding", "Flatten", "Identity", "Linear", "LogSoftmax", "ReLU", "SiLU",
    "Sigmoid", "Softmax", "Tanh", "ZeroPad1d", "ZeroPad2d",
]  # fmt: skip


def as_operand(x: TensorLike, weight: Tensor) -> Tensor:
    """Casts a float64 input to its weight's type, since NumPy's default should not widen a network."""
    x = F.asarray(x)
    return F.astype(x, weight.dtype) if x.dtype == dtypes.float64 else x


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike = None) -> Tensor:
    weight = F.asarray(weight)
    x = as_operand(x, weight)
    x = with_shape(
        x, x.raw_shape[:-1] + weight.raw_shape[-1:], f"a linear layer with weight {weight.type} cannot take {x.type}"
    )
    y = F.matmul(x, weight.T)
    return y if bias is None else y + bias


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = init.fan_in_uniform(in_features, out_features, in_features)
        self.bias = init.fan_in_uniform(in_features, out_features) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return linear(x, self.weight, self.bias)


def embedding(indices: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """Looks up rows of a table. The row that `padding_idx` numbers has no gradient."""
    rows = F.take(weight, indices, 0)
    if padding_idx is None:
        return rows
    is_padding = F.asarray(indices) == padding_idx % F.asarray(weight).raw_shape[0]
    return F.where(is_padding[..., None], F.stop_gradient(rows), rows)


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = init.normal_(init.filled(0, num_embeddings, embedding_dim))
        if padding_idx is not None:
            require(-num_embeddings <= padding_idx < num_embeddings, f"the table has no row {padding_idx} for padding")
            table = self.weight.numpy()
            table[padding_idx] = 0
            self.weight.assign(table)

    def forward(self, indices: TensorLike) -> Tensor:
        return embedding(indices, self.weight, self.padding_idx)


def one_hot(indices: TensorLike, num_classes: int) -> Tensor:
    num_classes = unwrap(num_classes)
    return F.astype(checked(indices, num_classes)[..., None] == F.arange(num_classes), dtypes.int64)


def dropout(x: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    require(0 <= p <= 1, f"a dropout probability is from 0 to 1, not {p}")
    if not training or p == 0:
        return F.asarray(x)
    x = F.asarray(x)
    return F.where(random.bernoulli(x.raw_shape, 1 - p), x * (1 / (1 - p) if p < 1 else 0.0), 0)


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: TensorLike) -> Tensor:
        return dropout(x, self.p, self.training)


def pad(x: TensorLike, pad: Sequence[int], *, value: float = 0) -> Tensor:
    """Pads a tensor. The widths come in pairs, from the last axis back, and a negative width crops."""
    pad = unwrap(pad)
    x = F.asarray(x)
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, f"cannot pad {x.type} by {list(pad)}")
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    padded = F.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], value)
    return padded[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]


class ZeroPad1d(Module):
    axes = 1

    def __init__(self, padding: int | Sequence[int]) -> None:
        self.padding = (padding,) * 2 * self.axes if isinstance(padding, int) else tuple(padding)

    def forward(self, x: TensorLike) -> Tensor:
        return pad(x, self.padding)


class ZeroPad2d(ZeroPad1d):
    axes = 2


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: TensorLike) -> Tensor:
        return F.flatten(x, self.start_dim, self.end_dim)


class Identity(Stateless, of=lambda x: x): ...


class ReLU(Stateless, of=F.relu): ...


class ELU(Stateless, of=F.elu): ...


class GELU(Stateless, of=F.gelu): ...


class SELU(Stateless, of=F.selu): ...


class SiLU(Stateless, of=F.silu): ...


class Sigmoid(Stateless, of=F.sigmoid): ...


class Tanh(Stateless, of=F.tanh): ...


def softmax(x: TensorLike, dim: int = -1) -> Tensor:
    return F.softmax(x, dim)


def log_softmax(x: TensorLike, dim: int = -1) -> Tensor:
    return F.log_softmax(x, dim)


class Softmax(Stateless, of=softmax): ...


class LogSoftmax(Stateless, of=log_softmax): ...
