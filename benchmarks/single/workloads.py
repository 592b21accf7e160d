"""The work, and the seeded weights and data that every system starts from. Weights have PyTorch's names."""

from dataclasses import dataclass

import numpy as np

HEADS, RATE, ADAM_RATE = 4, 0.01, 1e-3


def _matrix(rng, rows, columns):
    return rng.uniform(-1, 1, (rows, columns)).astype(np.float32) / np.float32(columns**0.5)


def _linear(rng, name, inputs, outputs):
    return {f"{name}.weight": _matrix(rng, outputs, inputs), f"{name}.bias": _matrix(rng, outputs, inputs)[:, 0].copy()}


def _norm(name, width):
    return {f"{name}.weight": np.ones(width, np.float32), f"{name}.bias": np.zeros(width, np.float32)}


@dataclass(frozen=True)
class Encoder:
    """Post-norm, ReLU, no biases in attention, mean squared error. Dropout is wherever PyTorch's layer has it."""

    layers: int
    batch: int = 1
    tokens: int = 2
    steps: int = 3000
    adam: bool = False
    dropout: float = 0.0
    width: int = 64
    hidden: int = 128

    def arrays(self):
        rng, weights = np.random.default_rng(0), {}
        for i in range(self.layers):
            weights[f"{i}.self_attn.in_proj_weight"] = _matrix(rng, 3 * self.width, self.width)
            weights[f"{i}.self_attn.out_proj.weight"] = _matrix(rng, self.width, self.width)
            weights |= _linear(rng, f"{i}.linear1", self.width, self.hidden)
            weights |= _linear(rng, f"{i}.linear2", self.hidden, self.width)
            weights |= _norm(f"{i}.norm1", self.width) | _norm(f"{i}.norm2", self.width)
        return weights, *rng.standard_normal((2, self.batch, self.tokens, self.width), np.float32)


@dataclass(frozen=True)
class Lstm:
    """A training step goes forward and back through the whole sequence, with mean squared error and SGD."""

    batch: int
    length: int = 100
    width: int = 128
    steps: int = 100
    adam = False
    dropout = 0.0

    def arrays(self):
        rng = np.random.default_rng(0)
        weights = {f"weight_{name}_l0": _matrix(rng, 4 * self.width, self.width) for name in ("ih", "hh")}
        weights |= {f"bias_{name}_l0": _matrix(rng, 4 * self.width, self.width)[:, 0].copy() for name in ("ih", "hh")}
        x = rng.standard_normal((self.length, self.batch, self.width), np.float32)
        return weights, x, np.tanh(np.roll(x, 1, 0)) / 2


@dataclass(frozen=True)
class Decoding:
    """GPT-2 124M in bf16, greedily from one token. A step is a token."""

    steps: int = 256
    layers: int = 12
    heads: int = 12
    width: int = 768
    vocabulary: int = 50257

    def arrays(self):
        rng, width = np.random.default_rng(0), self.width
        weights = {"wte.weight": _matrix(rng, self.vocabulary, width), "wpe.weight": 8 * _matrix(rng, 1024, width)}
        shapes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        for i in range(self.layers):
            weights |= _norm(f"h.{i}.ln_1", width) | _norm(f"h.{i}.ln_2", width)
            for name, (inputs, outputs) in shapes.items():
                weights |= _linear(rng, f"h.{i}.{name}", inputs * width, outputs * width)
        return weights | _norm("ln_f", width), rng.integers(self.vocabulary, size=(1, self.steps))


TINY = {f"tiny{layers}": Encoder(layers) for layers in (1, 2, 3, 4)}
OTHER = {
    **{f"batch{layers}": Encoder(layers, 8, 16, 1000, adam=True, dropout=0.1) for layers in (1, 4)},
    **{f"lstm{batch}": Lstm(batch) for batch in (1, 16)},
}
LARGE = {
    "medium": Encoder(2, 8, 64, 100, width=128, hidden=512),
    "large": Encoder(2, 16, 128, 20, width=512, hidden=2048),
    "wide_lstm": Lstm(64, width=512, steps=5),
}
WORKLOADS = TINY | OTHER | LARGE | {"gpt2": Decoding()}
