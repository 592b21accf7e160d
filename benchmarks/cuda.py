"""MiniLM on CUDA against torch.compile and against static builds, in bf16. It needs a GPU and a CUDA build of PyTorch.

Times are wall-clock, from Python, with the inputs already on the device.
"""

import torch
from torch import nn
from torch.nn import functional

import tandem as td
from benchmarks.common import MINILM, Results, median_seconds, repeated, tokens
from tandem.backends import get_backend

WIDTH, HEADS, HIDDEN, LAYERS = 384, 12, 1536, 6


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        heads = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind(), attn_mask=mask)
        x = self.first_norm(x + self.merge(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed(x))


class Encoder(nn.Module):
    """MiniLM's architecture with seeded weights, with one projection for the heads and PyTorch's fused attention."""

    def __init__(self):
        super().__init__()
        self.words, self.positions, self.kinds = (nn.Embedding(rows, WIDTH) for rows in (30522, 512, 2))
        self.norm, self.layers = nn.LayerNorm(WIDTH), nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, input_ids, attention_mask, token_type_ids):
        x = self.norm(self.words(input_ids) + self.kinds(token_type_ids) + self.positions.weight[: input_ids.shape[1]])
        for layer in self.layers:
            x = layer(x, attention_mask[:, None, None, :] > 0)
        return x.float()


def ours(function):
    marker = td.asarray([0], device="cuda")
    return repeated(function, finish=marker.numpy)  # A read waits for all the work before it.


def encoder(batches, lengths, shape):
    model = td.load(MINILM, device="cuda", dtype="bf16", dims={"batch_size": batches, "sequence_length": lengths})
    inputs = {name: td.asarray(x, device="cuda") for name, x in tokens(*shape).items()}
    return ours(lambda: model(**inputs))


def compare(results, what, runs, at_most):
    time, theirs = median_seconds(*runs, rounds=9, calls=30)
    results.add(what, time / theirs, ".2f", at_most=at_most, detail=f"{time * 1e6:.0f} against {theirs * 1e6:.0f} µs")


def against_torch_compile(results):
    torch.manual_seed(0)
    peer = torch.compile(Encoder().to("cuda", torch.bfloat16), mode="reduce-overhead", fullgraph=True)
    inputs = {name: torch.from_numpy(x).cuda() for name, x in tokens(32, 128).items()}
    runs = [encoder(32, 128, (32, 128)), repeated(lambda: peer(**inputs), torch.cuda.synchronize)]
    with torch.no_grad():
        compare(results, "MiniLM 32×128, time over torch.compile's", runs, at_most=1)


def against_static_builds(results):
    for shape in [(1, 16), (8, 128), (32, 384)]:
        runs = [encoder((1, 32), (1, 512), shape), encoder(*shape, shape)]
        compare(results, f"MiniLM {shape[0]}×{shape[1]}, time over a static build's", runs, at_most=1.15)


def main():
    results = Results(f"{get_backend('cuda').description}, against PyTorch {torch.__version__}")
    against_torch_compile(results)
    against_static_builds(results)
    results.exit()


if __name__ == "__main__":
    main()
