"""How a training step's compile time grows with depth, and whether memory stays flat over many steps."""

import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tandem as td
from benchmarks.common import Results
from benchmarks.compiler import CACHES
from examples.transformer import CONTEXT, CharacterModel, loss_of
from tandem.backends import get_backend, survey
from tandem.backends.protocol import Options
from tandem.data import DataLoader, TensorDataset

STEPS = 10_000


def compile_seconds(device, layers, sizes):
    """From tracing to a loaded program."""
    model, backend = CharacterModel(int(layers)), get_backend(device)
    optimizer = td.optim.Adam(model.parameters())
    dims = {"text": {0: td.Dim("batch", min=1, max=8), 1: td.Dim("length", min=2, max=CONTEXT + 1)}}
    step = td.jit(
        lambda text: optimizer.step(td.grad(loss_of)(model, text)),
        device=device,
        dims=dims if sizes == "dynamic" else None,
    )
    start = time.perf_counter()
    backend.compile(step.graph(np.zeros((8, CONTEXT + 1), np.int64)), Options())
    return time.perf_counter() - start


def chain_seconds(device, operations):
    def chain(x):
        for i in range(int(operations) // 2):
            x = td.tanh(x) + i % 7 / 8
        return x

    start = time.perf_counter()
    td.jit(chain, device=device)(np.zeros(100, np.float32)).numpy()
    return time.perf_counter() - start


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def growth_mib(device, style):
    """Of the process, from the 1,000th step on."""
    model = td.nn.Linear(16, 4)
    optimizer, rng = td.optim.SGD(model.parameters(), momentum=0.9), np.random.default_rng(0)
    dataset = TensorDataset(rng.standard_normal((99, 16), np.float32), rng.integers(4, size=99))
    loader, report = DataLoader(dataset, 8, shuffle=True, repeat=True), td.Receiver(float)

    def step(*_):
        x, y = loader()
        loss, gradients = td.value_and_grad(lambda model: td.nn.functional.cross_entropy(model(x), y))(model)
        optimizer.step(gradients)
        report(loss)

    once = td.jit(step, device=device)
    loop = td.jit(lambda count: td.for_loop(count, step, None), device=device)
    sizes = []
    for steps in (1000, STEPS):
        for _ in range(steps if style == "calls" else 1):
            once() if style == "calls" else loop(np.int32(steps))
        sizes.append(resident_bytes())
    return (sizes[1] - sizes[0]) / 2**20


def apart(function, *arguments):
    """In a process of its own, with every cache empty."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.training", function.__name__, *map(str, arguments)]
        return float(subprocess.check_output(command, env=os.environ | dict.fromkeys(CACHES, folder)))


def main(*devices):
    results = Results("Training: a transformer of width 128 with Adam, and a linear classifier")
    present = [name for name, backend in survey().items() if not isinstance(backend, td.TandemError)]
    for name in devices or [name for name in present if name not in ("numpy", "rtl")]:
        for sizes in ("fixed", "dynamic"):
            short, long = (apart(compile_seconds, name, layers, sizes) for layers in (4, 48))
            detail = f"{long:.1f} s over {short:.1f} s"
            results.add(f"{name}: 48 layers over 4, {sizes} sizes", long / short, ".1f", at_most=12, detail=detail)
        short, long = (apart(chain_seconds, name, operations) for operations in (2000, 20000))
        detail = f"{long:.1f} s over {short:.1f} s"
        results.add(f"{name}: a chain of 20,000 operations over 2,000", long / short, ".1f", at_most=10, detail=detail)
        for style in ("calls", "one loop"):
            growth = apart(growth_mib, name, style)
            results.add(f"{name}: MiB gained in {STEPS:,} steps as {style}", growth, ".1f", at_most=2)
    results.exit()


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in globals():
        print(globals()[sys.argv[1]](*sys.argv[2:]))
    else:
        main(*sys.argv[1:])
