"""Kernels that memory limits, against a copy."""

import torch

import tandem as td
from benchmarks.kernels.common import error, microseconds, operands

ROWS, COLUMNS = 65536, 4096


def run(results):
    ours, (x, weight, bias) = operands(td.bfloat16, (ROWS, COLUMNS), (COLUMNS,), (COLUMNS,))
    spare, wide = torch.empty_like(x), [y.float() for y in (x, weight, bias)]
    for name, function, expected in [
        ("softmax", lambda x, *_: td.softmax(x), lambda x, *_: x.softmax(-1)),
        ("layer norm", td.layer_norm, lambda x, *rest: torch.nn.functional.layer_norm(x, [COLUMNS], *rest)),
        ("transpose", lambda x, *_: x.T, lambda x, *_: x.T),
    ]:
        compiled = td.jit(function, device="cuda")
        results.add(f"{name}, relative error", error(compiled(*ours), expected(*wide)), ".1e", at_most=3e-3)
        time, copy = microseconds(lambda f=compiled: f(*ours), lambda: spare.copy_(x))
        detail = f"{2 * x.nbytes / time / 1e6:.2f} against {2 * x.nbytes / copy / 1e6:.2f} TB/s"
        results.add(f"{name}, rate over a copy's", copy / time, ".2f", at_least=0.85, detail=detail)
