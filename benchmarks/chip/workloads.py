"""The programs that the chip is measured on, at a batch of 1 and with a dynamic length, and their expected results."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
import transformers

import tandem as td
from benchmarks.common import MINILM, RANGES, tokens
from benchmarks.models import SUBJECTS, Positional
from examples.chat import Step
from tandem import nn
from tandem.backends.chip.link.linker import compile_binary
from tandem.backends.chip.runtime import ChipProgram
from tandem.backends.protocol import to_host
from tandem.compiler.ir.graph import Graph
from tandem.model import import_graph, locate
from tandem.runtime.runner import fitted, make_options
from tandem.sim.machine import Machine
from tandem.tools.verify import relative_error

LENGTH = 128


@dataclass(frozen=True)
class Workload:
    graph: Graph
    inputs: list
    expected: np.ndarray
    """This is the first output, computed in float32."""

    def compiled(self, chip="base"):
        """Compiles without the cache, which would fill with copies of the weights."""
        return ChipProgram(compile_binary(self.graph, make_options(td.bfloat16, chip)), Machine)

    def given(self, program):
        return fitted(program.signature, self.inputs)

    def run(self, program):
        """Returns the relative error and the statistics."""
        outputs, stats = program.run(*self.given(program))
        return relative_error(to_host(outputs[0]), self.expected), stats

    def time(self, program):
        return program.time(*self.given(program))


def gemm():
    a, b = np.random.default_rng(0).standard_normal((2, 512, 512)).astype(td.bfloat16)
    return Workload(td.jit(td.matmul).graph(a, b), [a, b], a.astype(np.float32) @ b.astype(np.float32))


def minilm(ranges=RANGES):
    inputs = tokens(1, LENGTH)
    (expected,) = onnxruntime.InferenceSession(locate(MINILM)).run(None, inputs)
    return Workload(import_graph(locate(MINILM), ranges), list(inputs.values()), expected)


def _pretrained(name):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return SUBJECTS[name].model()


@torch.no_grad()
def _exported(module, inputs, shapes=None, ranges=None):
    graph = import_graph(torch.export.export(module, inputs, dynamic_shapes=shapes), ranges)
    return Workload(graph, [x.numpy() for x in inputs], torch.utils._pytree.tree_leaves(module(*inputs))[0].numpy())


def _whole(name, dynamic, batch=1, length=LENGTH):
    model = _pretrained(name)
    inputs = SUBJECTS[name].inputs(model.config, batch, length)
    return _exported(Positional(model, [*inputs]), (*inputs.values(),), [(dynamic,) * len(inputs)])


def bert():
    return _whole("bert", {1: torch.export.Dim("length", max=512)})


def static_bert(batch, length):
    return _whole("bert", None, batch, length)


def resnet18():
    return _whole("resnet18", None)


def resnet50():
    return _whole("resnet50", None)


class _Decoder(Step):
    def forward(self, tokens, cache):
        return self.advance(tokens, cache)


def smollm2():
    """Decodes one token, with `LENGTH` tokens in the KV cache."""
    decoder, dynamic = _Decoder(_pretrained("smollm2")), torch.export.Dim.DYNAMIC
    config, text = (
        decoder.model.config,
        torch.from_numpy(np.random.default_rng(0).integers(1000, 30000, (1, LENGTH + 1))),
    )
    with torch.no_grad():
        _, cache = decoder(text[:, :-1], torch.zeros(config.num_hidden_layers, 2, config.num_key_value_heads, 0, 64))
        program = torch.export.export(decoder, (text[:, :5], cache), dynamic_shapes=({1: dynamic}, {3: dynamic}))
        graph = import_graph(program, {"tokens_1": (1, 512), "cache_3": (0, 512)})
        return Workload(graph, [text[:, -1:].numpy(), cache.numpy()], decoder(text[:, -1:], cache)[0].numpy())


class _Transformer(nn.Module):
    def __init__(self, vocabulary=256, width=256):
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(LENGTH, width)
        self.blocks = [nn.TransformerEncoderLayer(width, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(4)]
        self.head = nn.Linear(width, vocabulary)

    def forward(self, text, following):
        x = self.words(text) + self.positions.weight[: text.shape[1]]
        for block in self.blocks:
            x = block(x, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).reshape(-1, self.head.out_features), following.reshape(-1))


def training():
    """Builds a step of Adam on 4 texts.

    It returns the first layer's new moment, which depends on the whole gradient.
    """
    td.random.seed(0)
    model, length = _Transformer(), {1: td.Dim("length", min=1, max=LENGTH)}
    optimizer = td.optim.Adam(model.parameters())

    @td.jit(device="numpy", dims={"text": length, "following": length})
    def step(text, following):
        loss, gradients = td.value_and_grad(_Transformer.forward)(model, text, following)
        optimizer.step(gradients)
        return optimizer.state_dict()["state"][0]["exp_avg"], loss

    texts = np.random.default_rng(0).integers(256, size=(2, 4, LENGTH))
    graph, inputs = step.graph(*texts), [np.array(x) for x in step.inputs(*texts)]
    return Workload(graph, inputs, np.asarray(step(*texts)[0]))


WORKLOADS = {build.__name__: build for build in (gemm, bert, minilm, training, resnet18, resnet50, smollm2)}
