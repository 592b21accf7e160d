"""Convolutional networks through `torch.compile`: the operators stay whole, and activations keep their layout."""

import copy

import pytest
import torch
from torch import nn

from tandem.backends.reference import NumpyBackend
from tandem.torch import compiling
from tandem.torch.exchange import Exchange
from tests.support import assert_close


@pytest.fixture
def graphs(monkeypatch):
    """Those that the reference device is given, which here saves activations as a GPU would."""
    found, compile_graph = [], NumpyBackend.compile
    monkeypatch.setattr(
        NumpyBackend, "compile", lambda self, x, *rest: found.append(x) or compile_graph(self, x, *rest)
    )
    monkeypatch.setattr(compiling, "_prefers_channels_last", lambda device: True)
    return found


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_training_step(memory_format, graphs, monkeypatch):
    layers = [
        nn.Conv2d(3, 6, 3, 2, 1),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(6, 6, 3, groups=6),
    ]
    layers += [
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2),
        nn.AvgPool2d(3, 2),
    ]
    model = nn.Sequential(*layers).double().to(memory_format=memory_format)
    eager, x = copy.deepcopy(model), torch.randn(2, 3, 21, 18).double().to(memory_format=memory_format)
    copied, given = [], Exchange.given
    monkeypatch.setattr(Exchange, "given", lambda self, x: copied.append(not x.is_contiguous()) or given(self, x))
    results = [torch.compile(model, backend="tandem", fullgraph=True, options={"device": "numpy"})(x), eager(x)]
    assert results[0].stride() == results[1].stride()
    for result in results:
        result.square().sum().backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-10)
    forward, backward = ({type(node.op).__name__ for node in graph.nodes} for graph in graphs)
    assert {"Conv", "ConvTranspose", "ReduceWindow", "ArgReduceWindow", "Resize"} <= forward
    assert {"Conv", "ConvTranspose", "ConvWeightGradient", "ScatterWindow"} <= backward
    assert not {"Window", "MatMul"} & (forward | backward)
    assert (2, 11, 9, 6) in [node.shape for node in graphs[1].inputs]
    assert (2, 6, 11, 9) not in [node.shape for node in graphs[1].inputs]
    assert not any(copied)


def test_global_pooling_of_channels_last_needs_no_lookup(graphs):
    """PyTorch gives its result new strides with `as_strided`. A lookup would check indices, and so stall the host."""
    x = torch.randn(2, 6, 5, 3).to(memory_format=torch.channels_last).requires_grad_()
    pool = nn.AdaptiveAvgPool2d(1)
    results = [torch.compile(pool, backend="tandem", options={"device": "numpy"})(x), pool(x)]
    assert_close(*(y.detach() for y in results), 1e-6)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), 1e-6)
    assert not {"Gather", "Scatter"} & {type(node.op).__name__ for graph in graphs for node in graph.nodes}
