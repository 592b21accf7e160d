"""A training step of GPT-2 124M with AdamW: products in bf16, and float32 weights. The weights and text are seeded."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import tandem as td
from benchmarks.compiler import CACHES
from tandem import nn
from tandem.nn import functional

LAYERS, HEADS, WIDTH, VOCABULARY = 12, 12, 768, 50257
BATCH, LENGTH, RATE = 8, 1024, 3e-4
STEPS = 20


def arrays(layers=LAYERS):
    """The weights, and a text in which few tokens are common, so that there is something to learn."""
    rng = np.random.default_rng(0)
    shapes = {"wte": (VOCABULARY, WIDTH), "wpe": (LENGTH, WIDTH)}
    parts = {"attend": (3, 1), "merge": (1, 1), "widen": (4, 1), "narrow": (1, 4)}
    dense = {f"{i}.{name}": (WIDTH * m, WIDTH * n) for i in range(layers) for name, (m, n) in parts.items()}
    norms = ["last", *(f"{i}.{name}" for i in range(layers) for name in ("first", "second"))]
    weights = {name: rng.standard_normal(shape, np.float32) / 50 for name, shape in (shapes | dense).items()}
    weights |= {name: np.ones(WIDTH, np.float32) for name in norms}
    weights |= {f"{name}.bias": np.zeros(len(weights[name]), np.float32) for name in (*dense, *norms)}
    return weights, rng.zipf(1.3, (BATCH, LENGTH + 1)) % VOCABULARY


def loss_of(weights, text, functional):
    """`functional` is Tandem's or PyTorch's."""

    def linear(x, name):
        return functional.linear(x, weights[name], weights[f"{name}.bias"])

    def norm(x, name):
        return functional.layer_norm(x, (WIDTH,), weights[name], weights[f"{name}.bias"])

    x = functional.embedding(text[:, :-1], weights["wte"]) + weights["wpe"]
    for i in range(sum(name.endswith("attend") for name in weights)):
        parts = linear(norm(x, f"{i}.first"), f"{i}.attend").reshape(BATCH, LENGTH, 3, HEADS, -1)
        heads = (parts[:, :, j].swapaxes(1, 2) for j in range(3))
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(attended.swapaxes(1, 2).reshape(x.shape), f"{i}.merge")
        hidden = functional.gelu(linear(norm(x, f"{i}.second"), f"{i}.widen"), approximate="tanh")
        x = x + linear(hidden, f"{i}.narrow")
    logits = functional.linear(norm(x, "last"), weights["wte"])
    return functional.cross_entropy(logits.reshape(-1, VOCABULARY), text[:, 1:].reshape(-1))


def with_tandem(weights):
    weights = {name: nn.Parameter(x) for name, x in weights.items()}
    optimizer = td.optim.AdamW(weights.values(), RATE)

    @td.jit(device="cuda", dtype="bf16")
    def step(text):
        loss, gradients = td.value_and_grad(loss_of)(weights, text, functional)
        optimizer.step(list(gradients.values()))
        return loss

    return step


def with_torch(weights):
    import torch

    weights = {name: torch.tensor(x, device="cuda", requires_grad=True) for name, x in weights.items()}
    optimizer, compiled = torch.optim.AdamW(weights.values(), RATE, fused=True), torch.compile(loss_of, fullgraph=True)

    def step(text):
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(weights, text, torch.nn.functional)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(system):
    """In a process of its own. Memory is what the driver has handed out since before the weights went in."""
    import torch

    weights, text = arrays()
    if system == "torch":
        import torch._inductor.compile_fx
    text = torch.tensor(text, device="cuda") if system == "torch" else td.asarray(text, device="cuda")
    free, _ = torch.cuda.mem_get_info()
    step, start = with_torch(weights) if system == "torch" else with_tandem(weights), time.perf_counter()
    losses = [step(text).item()]
    cold = time.perf_counter() - start
    losses += [step(text).item() for _ in range(STEPS - 1)]
    gc.collect()  # A full collection of what compiling left would otherwise fall among the timed steps.
    start = time.perf_counter()
    [step(text) for _ in range(STEPS)][-1].item()
    seconds, used = (time.perf_counter() - start) / STEPS, free - torch.cuda.mem_get_info()[0]
    print(json.dumps({"cold": cold, "step": seconds, "memory": used / 2**30, "losses": losses}))


def run(results):
    def measured(system):
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys((*CACHES, "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
            return json.loads(
                subprocess.check_output([sys.executable, "-m", __name__, system], env=os.environ | caches)
            )

    ours, theirs = measured("tandem"), measured("torch")
    gap, ends = np.abs(np.divide(ours["losses"], theirs["losses"]) - 1).max(), ours["losses"][:: STEPS - 1]
    results.add("GPT-2's losses, worst relative difference", gap, ".1e", at_most=2e-2, detail=f"{np.round(ends, 2)}")
    for key, unit, target in [("step", "s", 1.15), ("memory", "GiB", 1), ("cold", "s", 0.5)]:
        detail = f"{ours[key]:.3g} against {theirs[key]:.3g} {unit}"
        results.add(f"GPT-2, {key} over torch.compile's", ours[key] / theirs[key], ".2f", at_most=target, detail=detail)


if __name__ == "__main__":
    measure(*sys.argv[1:])
