"""Causal attention, compiled once for every sequence length, on the default device and on the chip."""

import numpy as np

import tandem as td


def attention(x, wq, wk, wv):
    length, width = x.shape
    scores = (x @ wq) @ (x @ wk).T / width**0.5
    visible = td.arange(length)[:, None] >= td.arange(length)
    return td.softmax(td.where(visible, scores, -np.inf)) @ (x @ wv)


dims = {"x": {0: td.Dim("length", min=1, max=1024)}}
here, chip = td.jit(attention, dims=dims), td.jit(attention, dims=dims, device="sim", dtype="bf16")

rng = np.random.default_rng(0)
weights = rng.standard_normal((3, 64, 64), np.float32) / 8
for length in (1, 17, 300):
    x = rng.standard_normal((length, 64), np.float32)
    expected, actual = here(x, *weights).numpy(), chip(x, *weights).numpy()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    stats = chip.stats
    print(f"length {length:3}: {stats.cycles:7,} cycles, {stats.utilization:5.1%} utilization, error {error:.0e}")
print(f"{chip.stats.compiles} compilation")
