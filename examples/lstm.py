"""Trains an LSTM to continue lines of text. Each batch is as long as its longest line, and one compilation serves all.

The text is the language reference that comes with Python (Python Software Foundation, PSF licence).
"""

import argparse
from pydoc_data.topics import topics

import numpy as np

import tandem as td
from tandem import nn
from tandem.data import DataLoader

LONGEST, PADDING = 80, -100
LINES = sorted({line.strip().encode()[:LONGEST] for text in topics.values() for line in text.splitlines()} - {b""})


def collate(lines):
    """Returns inputs and targets as [time, line], and the lengths. A newline stands before each line."""
    lengths = np.array([len(line) for line in lines])
    inputs, targets = np.zeros((2, lengths.max(), len(lines)), np.int64) + np.array([0, PADDING])[:, None, None]
    for i, line in enumerate(lines):
        inputs[: len(line), i], targets[: len(line), i] = list(b"\n" + line[:-1]), list(line)
    return inputs, targets, lengths


class Speller(nn.Module):
    def __init__(self):
        self.embedding, self.lstm, self.head = nn.Embedding(256, 32), nn.LSTM(32, 128), nn.Linear(128, 256)

    def forward(self, inputs, lengths):
        return self.head(self.lstm(self.embedding(inputs), lengths=lengths)[0])


def prepare():
    td.random.seed(0)
    return Speller(), DataLoader(LINES, batch_size=16, shuffle=True, collate_fn=collate)


def train(device=None, epochs=1):
    model, loader = prepare()
    optimizer = td.optim.Adam(model.parameters(), lr=1e-2)
    axes = {0: td.Dim("time", min=1, max=LONGEST), 1: loader.batch}

    def loss_of(model, inputs, targets, lengths):
        return nn.functional.cross_entropy(model(inputs, lengths).reshape(-1, 256), targets.reshape(-1))

    @td.jit(device=device, dims={"inputs": axes, "targets": axes, "lengths": {0: loader.batch}})
    def step(inputs, targets, lengths):
        loss, gradients = td.value_and_grad(loss_of)(model, inputs, targets, lengths)
        nn.utils.clip_grad_norm_(gradients, 1.0)
        optimizer.step(gradients)
        return loss

    losses, shapes = [], set()
    for batch in (batch for _ in range(epochs) for batch in loader):
        losses.append(step(*batch).item())
        shapes.add(batch[0].shape)
        if len(losses) % 50 == 0:
            print(f"step {len(losses)}: loss {np.mean(losses[-50:]):.4f}", flush=True)
    print(f"{len(shapes)} shapes of batch, {step.stats.compiles} compilation")
    return losses, step.stats.compiles


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--epochs", type=int, default=1)
    train(**vars(parser.parse_args()))
