"""BERT-base on four linked `base` chips against one: the latency of a text, and the throughput of training."""

import numpy as np

import tandem as td
from benchmarks.chip import workloads
from benchmarks.common import Results
from tandem import nn
from tandem.backends.mesh.compiling import compile_on_mesh
from tandem.runtime.runner import make_options

TEXTS = 16


class Classifier(nn.Module):
    """BERT-base's architecture, without dropout."""

    def __init__(self, width=768):
        self.words, self.positions = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm, self.pooler, self.head = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, 2)
        self.blocks = [nn.TransformerEncoderLayer(width, 12, 3072, 0.0, "gelu", batch_first=True) for _ in range(12)]

    def forward(self, text, labels):
        x = self.norm(self.words(text) + self.positions.weight[: text.shape[1]])
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(td.tanh(self.pooler(x[:, 0]))), labels)


def training():
    """Builds a step of SGD, since Adam's state does not fit one chip. It returns the gradient of the first norm."""
    td.random.seed(0)
    optimizer, rng = td.optim.SGD((model := Classifier()).parameters(), 0.01), np.random.default_rng(0)

    def step(text, labels):
        gradients = td.grad(Classifier.forward)(model, text, labels)
        optimizer.step(gradients)
        return gradients[model.norm.weight]

    return step, (rng.integers(30522, size=(TEXTS, workloads.LENGTH)), rng.integers(2, size=TEXTS))


def compare(results, what, alone, shared, target):
    detail = f"{alone.cycles:,} cycles on one, {shared.cycles:,} on four"
    results.add(what, alone.cycles / shared.cycles, ".2f", at_least=target, detail=detail)
    weights = ", ".join(f"{x.weight_bytes / 1e6:.0f}" for x in shared.shards)
    print(f"{'':9}{shared.sent_bytes / 1e6:.0f} MB over the links; MB of weights on each chip: {weights}")


def main():
    results, bert = Results("Four `base` chips with links of 16 B/cycle, bf16"), workloads.bert()
    error, stats = bert.run(compile_on_mesh(bert.graph, td.Mesh(tensor=4), "sim", make_options("bf16", "base")))
    results.add("tensor parallel, relative error", error, ".1e", at_most=2e-2)
    compare(results, "tensor parallel at 128 tokens, times faster", bert.time(bert.compiled()), stats, 3.4)

    step, batch = training()
    reference = td.jit(step, device="numpy")
    graph, inputs = reference.graph(*batch), list(map(np.array, reference.inputs(*batch)))
    whole = workloads.Workload(graph, inputs, np.asarray(reference(*batch)))
    step, batch = training()
    staged = td.jit(step, device="sim", dtype="bf16", mesh=td.Mesh(pipeline=4, micro_batches=TEXTS))
    error = workloads.relative_error(np.asarray(staged(*batch)), whole.expected)
    results.add("pipelined training, relative error of a gradient", error, ".1e", at_most=5e-2)
    compare(results, "in 16 micro-batches, times the throughput", whole.time(whole.compiled()), staged.stats, 3)
    results.exit()


if __name__ == "__main__":
    main()
