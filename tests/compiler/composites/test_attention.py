import numpy as np
import pytest
import torch

import tandem as td
from tandem.compiler.composites.attention import Attention
from tandem.compiler.composites.softmax import Softmax
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import MatMul
from tandem.compiler.sharding import partition
from tandem.compiler.sharding.grid import Grid
from tandem.nn.functional import scaled_dot_product_attention
from tests.support import assert_close


def grouped(q, k, v, bias):
    return scaled_dot_product_attention(q, k, v, bias, is_causal=True, enable_gqa=True)


def arrays(rng):
    return [rng.standard_normal(shape, np.float32) for shape in ((3, 4, 7, 5), (3, 2, 9, 5), (3, 2, 9, 6), (4, 7, 9))]


def test_masks_dropout_and_grouped_queries_are_one_operator(rng):
    def attend(q, k, v, bias):
        return scaled_dot_product_attention(q, k, v, bias, 0.1, is_causal=True, enable_gqa=True)

    graph = td.jit(attend).graph(*arrays(rng))
    (node,) = (x for x in graph.nodes if isinstance(x.op, Attention | MatMul))
    assert [x.shape for x in node.inputs[:3]] == [(3, 2, 2, 7, 5), (3, 2, 1, 9, 5), (3, 2, 1, 9, 6)]
    assert str(parse_graph(str(graph))) == str(graph)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_it_is_sharded_along_the_batch_the_heads_and_the_queries(axis, rng):
    def sharded(q, *others):
        return grouped(td.shard(q.reshape(3, 2, 2, 7, 5), axis + (axis == 2), "x").reshape(q.shape), *others)

    q, k, v, bias = map(torch.tensor, given := arrays(rng))
    mask = bias.masked_fill(~torch.ones(7, 9, dtype=torch.bool).tril(), -torch.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    assert_close(td.jit(sharded, device="numpy", mesh=td.Mesh(x=2))(*given), expected, 1e-5)
    parts = partition(td.jit(sharded).graph(*given), Grid((("x", 2),)), td.float32, 4, {}).graphs
    sizes = [np.prod(x.shape) for graph in parts for x in graph.nodes if isinstance(x.op, Attention)]
    assert len(sizes) == 2 and sum(sizes) == expected.numel()


@pytest.mark.parametrize("name", ["a custom gradient", "a reduction"])
def test_a_score_function_keeps_its_gradient(name, rng):
    def score(library, s):
        return library.sigmoid(s) * 3 if name == "a custom gradient" else s / (s * s).sum(-1)[..., None]

    def attend(*x):
        return scaled_dot_product_attention(*x, scale=1.0, score=lambda s, *_: score(td, s))

    given = rng.standard_normal((3, 2, 2, 5, 4))
    q, k, v = inputs = [torch.tensor(x, requires_grad=True) for x in given]
    expected = torch.autograd.grad(((score(torch, q @ k.mT).softmax(-1) @ v) ** 2).sum(), inputs)
    for ours, theirs in zip(td.grad(lambda *x: td.sum(attend(*x) ** 2), (0, 1, 2))(*given), expected, strict=True):
        assert_close(ours, theirs, 1e-10)


def test_a_gradient_leaves_the_operator_whole_and_has_a_gradient_of_its_own(rng):
    def loss(*x):
        return td.sum(grouped(*x) ** 2)

    def penalty(*x):
        return sum(td.sum(part**2) for part in td.grad(loss, everything)(*x))

    given, everything = [np.float64(x) for x in arrays(rng)], (0, 1, 2, 3)
    assert sum(isinstance(x.op, Attention) for x in td.jit(td.grad(loss)).graph(*given).nodes) == 1
    q, k, v, bias = inputs = [torch.tensor(x, requires_grad=True) for x in given]
    scores = q @ k.repeat_interleave(2, 1).mT / 5**0.5 + bias
    result = scores.masked_fill(~torch.ones(7, 9, dtype=torch.bool).tril(), -torch.inf).softmax(
        -1
    ) @ v.repeat_interleave(2, 1)
    first = torch.autograd.grad((result**2).sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum((part**2).sum() for part in first), inputs)
    for function, expected in ((loss, first), (penalty, second)):
        for ours, theirs in zip(td.grad(function, everything)(*given), expected, strict=True):
            assert_close(ours, theirs.detach(), 1e-10)


def test_a_sharded_training_step_computes_its_softmax_once(rng):
    def loss(q, k, v):
        return td.sum(scaled_dot_product_attention(td.shard(q, 2, "x"), k, v) ** 2)

    graph = td.jit(td.value_and_grad(loss, (0, 1, 2))).graph(*rng.standard_normal((3, 2, 4, 8, 5), np.float32))
    for part in partition(graph, Grid((("x", 2),)), td.float32, 3, {}).graphs:
        assert sum(isinstance(x.op, Attention | Softmax) for x in part.nodes) == 1
