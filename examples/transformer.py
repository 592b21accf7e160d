"""Trains a character transformer, and writes with it. With --checkpoint, a run that was stopped goes on from there.

The text is the language reference that comes with Python (Python Software Foundation, PSF licence).
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tandem as td
from tandem import nn
from tandem.data import DataLoader, TensorDataset

TEXT = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)
CHARACTERS, CONTEXT, STEPS_A_CALL = 128, 64, 50


class CharacterModel(nn.Module):
    def __init__(self, layers=4, width=128, context=CONTEXT):
        self.characters, self.positions = nn.Embedding(CHARACTERS, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CHARACTERS)

    def forward(self, text):
        x = self.characters(text) + self.positions.weight[: text.shape[1]]
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


def loss_of(model, text):
    return nn.functional.cross_entropy(model(text[:, :-1]).reshape(-1, CHARACTERS), text[:, 1:].reshape(-1))


def passages(batch, context=CONTEXT):
    windows = np.lib.stride_tricks.sliding_window_view(TEXT, context + 1)
    return DataLoader(TensorDataset(windows), batch, shuffle=True, drop_last=True, repeat=True)


def prepare():
    td.random.seed(0)
    return CharacterModel(), passages(batch=16)


def train(device=None, steps=400, checkpoint=None):
    model, loader = prepare()
    optimizer, losses = td.optim.AdamW(model.parameters(), lr=2e-3), []
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint and checkpoint.exists():
        losses = td.load_checkpoint(checkpoint, **state)["losses"]
    report = td.Receiver(lambda loss: losses.append(float(loss)))

    def step(i, _):
        loss, gradients = td.value_and_grad(loss_of)(model, *loader())
        optimizer.step(gradients)
        report(loss)

    run = td.jit(lambda count: td.for_loop(count, step, None), device=device)
    while len(losses) < steps:
        run(np.int32(count := min(STEPS_A_CALL, steps - len(losses))))
        print(f"step {len(losses)}: loss {np.mean(losses[-count:]):.4f}", flush=True)
        if checkpoint:
            td.save_checkpoint(checkpoint, **state, losses=losses)
    return model, losses


def write(model, prompt, device=None):
    """Samples characters one after another until the context is full, in one call."""

    def extend(i, text):
        text[len(prompt) + i] = td.random.categorical(2 * model(text[None, : len(prompt) + i])[0, -1])
        return text

    model.eval()
    fill = td.jit(lambda text: td.for_loop(CONTEXT - len(prompt), extend, text), device=device)
    return bytes(fill(np.array(list(prompt.ljust(CONTEXT)))).tolist()).decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--checkpoint", type=Path)
    options = parser.parse_args()
    print(write(train(**vars(options))[0], b"The ", options.device))
