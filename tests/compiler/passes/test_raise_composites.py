"""Hand-written softmax and attention: what they are raised to, and that they keep their values."""

import math

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.composites.softmax import LogSoftmax, Softmax
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.raise_composites import raise_composites
from tests.support import assert_close, relative_l2, run


def shifted(x):
    return x - td.max(x, -1, keepdims=True)


def over_sum(e):
    return e / td.sum(e, -1, keepdims=True)


def with_reshapes(x):
    e = td.exp(x - td.max(x, -1)[..., None])
    return e / td.sum(e, -1).reshape(*x.shape[:-1], 1)


SOFTMAXES = {
    "keepdims": lambda x: over_sum(td.exp(shifted(x))),
    "reshapes": with_reshapes,
    "reciprocal": lambda x: (1 / td.sum(e := td.exp(shifted(x)), -1))[..., None] * e,
    "exp twice": lambda x: td.exp(shifted(x)) / td.sum(td.exp(shifted(x)), -1, keepdims=True),
    "no max": lambda x: over_sum(td.exp(x)),
    "stop_gradient": lambda x: over_sum(td.exp(x - td.stop_gradient(td.max(x, -1, keepdims=True)))),
    "late scale": lambda x: over_sum(td.exp(shifted(x * 2) * 0.5)),
    "exp2": lambda x: over_sum(2.0 ** shifted(x * math.log2(math.e))),
    "log_softmax": lambda x: td.exp(td.log_softmax(x)),
    "logsumexp": lambda x: td.exp(x - td.logsumexp(x, -1, keepdims=True)),
    "log of sum": lambda x: td.exp((z := shifted(x)) - td.log(td.sum(td.exp(z), -1))[..., None]),
}
ATTENTIONS = {name: lambda s, v, softmax=softmax: softmax(s) @ v for name, softmax in SOFTMAXES.items()} | {
    "normalised last": lambda s, v: (e := td.exp(shifted(s))) @ v / td.sum(e, -1, keepdims=True),
}


def attention(name, mask=None):
    def attend(q, k, v):
        scores = q @ k.mT * 0.125
        return ATTENTIONS[name](scores if mask is None else td.where(mask, scores, -math.inf), v)

    return attend


def with_gradients(function):
    return lambda *x: (function(*x), *td.grad(lambda *x: td.sum(function(*x) ** 2), (0, 1, 2))(*x))


def families(function, *arguments, architecture=90):
    program = program_for(td.jit(function).graph(*arguments), Cuda(architecture), td.float32, "graph")
    return [call.kernel.family for call in program.calls]


def test_attention_before_and_after():
    graph = parse_graph("""
        %q: float32[5, 4] = Input('q')
        %k: float32[4, 7] = Input('k')
        %v: float32[7, 3] = Input('v')
        %scores = MatMul() %q %k
        %max = Reduce(Fn.MAX, axis=1) %scores
        %max1 = Reshape((5, 1)) %max
        %max2 = Broadcast((5, 7)) %max1
        %shifted = Elementwise(Fn.SUB) %scores %max2
        %e = Elementwise(Fn.EXP) %shifted
        %sum = Reduce(Fn.ADD, axis=1) %e
        %sum1 = Reshape((5, 1)) %sum
        %sum2 = Broadcast((5, 3)) %sum1
        %weighed = MatMul() %e %v
        %y = Elementwise(Fn.DIV) %weighed %sum2
        output 'y' %y""")
    assert_expected_inline(
        str(raise_composites(graph)),
        """\
region 0 () {
  %0: float32[] = Input('0')
  output '0' %0
}
%0: float32[5, 4] = Input('q')
%1: float32[4, 7] = Input('k')
%2: float32[7, 3] = Input('v')
%3: float32[7, 4] = Permute((1, 0)) %1
%4: float32[5, 3] = Attention(region[0], weight_mod=region[0], safe=False) %0 %3 %2
output 'y' %4""",
    )


@pytest.mark.parametrize("name", ATTENTIONS)
def test_each_spelling_is_one_kernel_and_its_gradient_is_fused(name):
    x = np.zeros((2, 4, 512, 64), td.bfloat16)
    attend = attention(name, np.tri(512, dtype=bool))
    assert families(attend, x, x, x) == ["attention"]
    assert families(with_gradients(attend), x, x, x).count("attention") == 4


@pytest.mark.parametrize("name", ATTENTIONS)
def test_gradients_match_pytorch(name, rng):
    given = rng.standard_normal((3, 2, 9, 9), np.float32)  # Square, so that a wrong axis would fit.
    q, k, v = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in given)
    result = (q @ k.mT * 0.125).softmax(-1) @ v
    expected = result.detach(), *torch.autograd.grad((result**2).sum(), (q, k, v))
    for actual, wanted in zip(run("numpy", with_gradients(attention(name)), *given), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("name", ["keepdims", "log_softmax", "normalised last"])
@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_a_fully_masked_row_keeps_its_value(device, name, dtype, rng):
    heads = 2 if device == "sim" else 64  # A GPU fuses only many scores.
    given, mask = rng.standard_normal((3, 1, heads, 65, 16), np.float32), np.tri(65, k=-1, dtype=bool)
    actual, as_written = (
        run(device, attention(name, mask), *given, dtype=dtype),
        run("numpy", attention(name, mask), *given),
    )
    np.testing.assert_array_equal(as_written[:, :, 0], 0 if name == "log_softmax" else np.nan)
    np.testing.assert_array_equal(actual[:, :, 0], as_written[:, :, 0])
    assert relative_l2(actual[:, :, 1:], as_written[:, :, 1:]) < (1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("device", ["interpreted_sm90", "interpreted_portable"], indirect=True)
def test_a_fully_masked_row_is_nan_in_a_gpu_kernel(device, rng):
    test_a_fully_masked_row_keeps_its_value(device, "keepdims", "bf16", rng)


@pytest.mark.parametrize("architecture", [80, 89, 120])
def test_other_gpus_fuse_it_too(architecture):
    x = np.zeros((2, 4, 512, 64), td.bfloat16)
    assert families(attention("keepdims"), x, x, x, architecture=architecture) == ["attention"]


NOT_SOFTMAXES = {
    "the sum is broadcast along the wrong axis": lambda x: (e := td.exp(x)) / td.sum(e, -1),
    "the sum is of something else": lambda x: td.exp(x) / td.sum(td.exp(x.T), -1, keepdims=True),
    "the denominator has an epsilon": lambda x: (e := td.exp(x)) / (td.sum(e, -1, keepdims=True) + 1e-3),
    "the shift that is added back differs": lambda x: (
        x - (td.log(td.sum(td.exp(shifted(x)), -1, keepdims=True)) + td.max(x, 0, keepdims=True))
    ),
    "each step rounds, outside attention": lambda x: over_sum(td.exp(x.astype(td.float16))),
}


@pytest.mark.parametrize("name", NOT_SOFTMAXES)
def test_what_only_resembles_a_softmax_stays(name):
    graph = raise_composites(td.jit(NOT_SOFTMAXES[name]).graph(np.zeros((6, 6), np.float32)))
    assert not any(isinstance(node.op, Softmax | LogSoftmax) for node in graph.nodes)


@pytest.mark.parametrize("transform", [td.grad, td.value_and_grad])
def test_a_loss_keeps_the_exponential_of_its_log_softmax(transform):
    loss = transform(lambda x: td.nn.functional.cross_entropy(x, np.arange(6)))
    graph = raise_composites(td.jit(loss).graph(np.zeros((6, 9), np.float32)))
    assert [type(x.op) for x in graph.nodes if isinstance(x.op, Softmax | LogSoftmax)] == [LogSoftmax]


def test_a_shift_by_other_rows_maxima_is_kept(rng):
    def function(x):
        return over_sum(td.exp(x - td.max(x, -1)))

    x = rng.standard_normal((6, 6), np.float32)
    assert_close(run("sim", function, x), torch.tensor(x - x.max(-1)).softmax(-1), 1e-5)


def test_a_loop_body_is_raised_along_any_axis():
    def function(x):
        return td.for_loop(3, lambda _, x: (e := td.exp(x)) / td.sum(e, 0), x)

    assert "Softmax(axis=0, safe=False)" in str(raise_composites(td.jit(function).graph(np.zeros((4, 6), np.float32))))


IN_PYTORCH = {
    "amax": lambda s, v: (e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True) @ v,
    "max with indices": lambda s, v: (e := (s - s.max(-1)[0].unsqueeze(-1)).exp()) / e.sum(-1).unsqueeze(-1) @ v,
    "logsumexp": lambda s, v: (s - s.logsumexp(-1, keepdim=True)).exp() @ v,
    "normalised last": lambda s, v: (e := (s - s.amax(-1, keepdim=True)).exp()) @ v / e.sum(-1, keepdim=True),
}


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_imported_spellings_are_fused(name):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return IN_PYTORCH[name](q @ k.mT / 4, v)

    given = tuple(torch.randn(3, 2, 2, 70, 16, generator=torch.Generator().manual_seed(0)).clone().unbind())
    model = td.load(torch.export.export(Attention(), given), device="sim", dtype="bf16", profile=True)
    assert_close(*model(*given).values(), Attention()(*given).numpy(), 3e-2)
    assert [layer.kind for layer in model.stats.profile.layers if layer.macs] == ["attention"]
