"""OpenCL on the CPU against ONNX Runtime and NumPy, each with every core."""

import numpy as np
import onnxruntime

import tandem as td
from benchmarks.common import MINILM, RANGES, Results, median_seconds, repeated, tokens
from tandem.backends import survey
from tandem.model import locate


def main():
    results = Results(f"MiniLM 8×128, fp32, against ONNX Runtime {onnxruntime.__version__}")
    inputs, peer = tokens(8, 128), onnxruntime.InferenceSession(locate(MINILM), providers=["CPUExecutionProvider"])
    for name, backend in survey().items():
        if name.startswith("opencl") and not isinstance(backend, td.TandemError) and backend.dialect.is_cpu:
            compare(results, backend, inputs, peer)
            multiply(results, backend.name)
    results.exit()


def compare(results, backend, inputs, peer):
    model = td.load(MINILM, device=backend.name, dims=RANGES)
    runs = [lambda: model(**inputs)["last_hidden_state"].numpy(), lambda: peer.run(None, inputs)[0]]
    actual, expected = (run() for run in runs)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    results.add(f"{backend.name}: relative error", error, ".1e", at_most=1e-4, detail=backend.description)
    ours, theirs = median_seconds(*map(repeated, runs), rounds=15, pause=0.2)  # The peer's idle threads spin a while.
    detail = f"{ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms"
    results.add(f"{backend.name}: time over the peer's", ours / theirs, ".2f", at_most=2, detail=detail)


def multiply(results, device, size=2048):
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    compiled, (*given, marker) = td.jit(td.matmul, device=device), (td.asarray(x, device=device) for x in (a, b, [0]))
    error = np.linalg.norm(compiled(*given).numpy() - a.astype(np.float64) @ b) / size**1.5
    results.add(f"{device}: {size}³ GEMM, relative error", error, ".1e", at_most=1e-5)
    runs = repeated(lambda: compiled(*given), marker.numpy), repeated(lambda: a @ b)
    rate, peer = (2 * size**3 / seconds / 1e9 for seconds in median_seconds(*runs, rounds=9, pause=0.2))
    detail = f"{rate:.0f} against {peer:.0f} GFLOP/s"
    results.add(f"{device}: {size}³ GEMM, rate over NumPy's", rate / peer, ".2f", at_least=0.8, detail=detail)


if __name__ == "__main__":
    main()
