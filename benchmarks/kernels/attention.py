"""Causal attention against cuDNN, and other mechanisms beside it."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tandem as td
from benchmarks.kernels.common import error, microseconds, operands
from tandem.nn.functional import scaled_dot_product_attention

SHAPE = BATCH, HEADS, LENGTH, WIDTH = 4, 16, 4096, 128
OPERATIONS = 2 * BATCH * HEADS * LENGTH**2 * WIDTH
"""Of the forward pass. The backward one counts as 2.5 times that."""


def causal(q, k, v, **options):
    return scaled_dot_product_attention(q, k, v, is_causal=True, **options)


def both(q, k, v, cotangent):
    def loss(*inputs):
        return td.sum(causal(*inputs).astype(td.float32) * cotangent)

    return causal(q, k, v), *td.grad(loss, argnums=(0, 1, 2))(q, k, v)


MECHANISMS = {
    "a window of 1,024": lambda *x: causal(*x, mask=lambda b, h, i, j: i - j < 1024),
    "ALiBi": lambda *x: causal(*x, score=lambda s, b, h, i, j: s + (j - i) * 2.0 ** (-8.0 * (h + 1) / HEADS)),
    "4 heads of keys": lambda q, k, v: causal(q, k[:, :4], v[:, :4], enable_gqa=True),
}


@sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
def run(results):
    ours, (*inputs, cotangent) = operands(td.bfloat16, *[SHAPE] * 4)
    inputs = [x.requires_grad_() for x in inputs]

    def peer():
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)

    def peer_both():
        return (result := peer()).detach(), *torch.autograd.grad(result, inputs, cotangent)

    forward, whole = td.jit(causal, device="cuda"), td.jit(both, device="cuda")
    results.add(
        "attention, worst difference from cuDNN", max(map(error, whole(*ours), peer_both())), ".1e", at_most=1e-2
    )
    runs = lambda: forward(*ours[:3]), torch.no_grad()(peer), lambda: whole(*ours), peer_both
    first, theirs, total, their_total = microseconds(*runs, calls=4)
    for name, work, time, other, target in [
        ("forward", 1, first, theirs, 0.75),
        ("backward", 2.5, total - first, their_total - theirs, 0.55),
    ]:
        detail = f"{work * OPERATIONS / time / 1e6:.0f} against {work * OPERATIONS / other / 1e6:.0f} TFLOP/s"
        results.add(f"causal attention {name}, rate over cuDNN's", other / time, ".2f", at_least=target, detail=detail)
    for name, function in {"causal": causal, **MECHANISMS}.items():
        compiled = td.jit(function, device="cuda")
        print(f"    {name}: {microseconds(lambda f=compiled: f(*ours[:3]), calls=4)[0]:.0f} µs")
