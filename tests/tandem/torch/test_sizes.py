"""Dynamic sizes and Python's numbers in PyTorch's graphs, against eager PyTorch."""

import gc
import math
import warnings

import numpy as np
import pytest
import sympy
import torch
import transformers
from torch import nn
from torch.export import Dim, export
from torch.utils._sympy.functions import FloorDiv, Mod

import tandem as td
from tandem.backends import get_backend
from tandem.compiler.ir.primitives import Input, TensorType
from tandem.compiler.ir.symint import unwrap
from tandem.importers.building import model_graph
from tandem.model import Model
from tandem.runtime.runner import make_options
from tandem.support.variants import RecompileWarning
from tandem.torch.compiled_graph import _Variant
from tandem.torch.guards import check_traced


def compiled(function, device="numpy", reports=None, **settings):
    options = {"device": device, "report": None if reports is None else reports.append}
    return torch.compile(function, backend="tandem", options=options, **settings)


SMALL = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, num_key_value_heads=1)),
    "qwen": lambda: transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**DECODER, num_key_value_heads=1, head_dim=8)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL, n_embd=16, n_layer=2, n_head=2)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**SMALL, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0)
    ),
}
ONE, PADDED = [[5, 9, 4]], [[5, 9, 4, 7], [0, 0, 8, 3]]


@pytest.mark.parametrize(
    ("device", "name", "ids", "options"),
    [
        ("sim", "gpt2", ONE, {}),
        ("cuda", "llama", PADDED, {}),
        pytest.param("opencl", "llama", ONE, {}, marks=pytest.mark.full),
        pytest.param("sim", "qwen", PADDED, {}, marks=pytest.mark.full),
        pytest.param("sim", "llama", PADDED, {"cache_implementation": "static"}, marks=pytest.mark.full),
        pytest.param("sim", "t5", PADDED, {"num_beams": 3}, marks=pytest.mark.full),
    ],
    indirect=["device"],
)
@torch.no_grad()
def test_generate_compiles_each_graph_once(device, name, ids, options):
    model, ids, reports = MODELS[name]().eval(), torch.tensor(ids), []
    options = options | {
        "attention_mask": (ids > 0).long(),
        "min_new_tokens": 8,
        "max_new_tokens": 8,
        "do_sample": False,
    }
    expected = model.generate(ids, **options)
    model.forward = compiled(model.forward, device, reports)
    assert torch.equal(model.generate(ids, **options), expected)
    assert [stats.compiles for stats in reports] == [1] * 8


def attend(query, keys, values):
    return nn.functional.scaled_dot_product_attention(query, keys, values)


def test_an_exported_cache_gets_one_length(tmp_path):
    class Attention(nn.Module):
        forward = staticmethod(attend)

    def inputs(keys, values):
        return torch.randn(1, 2, 1, 8), torch.randn(1, 2, keys, 8), torch.randn(1, 2, values, 8)

    shapes = (None, {2: Dim.AUTO}, {2: Dim.AUTO})
    td.load(export(Attention(), inputs(5, 5), dynamic_shapes=shapes), device="sim").save(tmp_path / "m.tdm")
    model, given = td.load(tmp_path / "m.tdm"), inputs(11, 11)
    assert len(model.signature.dims) == 1
    np.testing.assert_allclose(model(*given)["output"], attend(*given), atol=1e-4)
    with pytest.raises(td.TandemError, match="is 4 in input 'keys' but 6 in input 'values'"):
        model(*inputs(4, 6))


def test_sizes_that_were_equal_by_chance_part_once():
    def function(*parts):
        return torch.cat(parts).cumsum(0)

    ours = compiled(function, reports=(reports := []))
    for lengths in [(5, 5, 5), (9, 9, 9), (4, 6, 4), (7, 2, 3), (8, 8, 8)]:
        for x in (parts := [torch.randn(n) for n in lengths]):
            torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(ours(*parts), function(*parts))
    assert [stats.compiles for stats in reports] == [1, 1, 2, 2, 2]


def test_a_graph_that_needs_fixed_sizes_warns_once_and_keeps_few():
    def function(x):
        return x[: int(x.shape[0] / 49 * 49)] + 1

    def alive():
        gc.collect()
        return sum(type(x) is _Variant for x in gc.get_objects())

    ours, before = compiled(function, dynamic=True), alive()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in map(torch.randn, range(20, 34)):
            torch.testing.assert_close(ours(x), function(x))
    (warning,) = (x for x in caught if x.category is RecompileWarning)
    assert "cannot be compiled for a range of sizes" in str(warning.message)
    assert alive() - before <= 8


def test_pythons_floats_have_64_bits():
    def function(x):
        n = x.shape[0]
        return n / 3, torch.full((2,), n / 7, dtype=torch.float64), x + math.trunc((4 - n) / 4), x * (n / 3)

    ours = compiled(function, dynamic=True, fullgraph=True)
    for x in map(torch.randn, (10, 11)):
        torch.testing.assert_close(ours(x), function(x), rtol=0, atol=0)


def test_integers_do_not_pass_through_floats():
    def function(x, w):
        pooled = [
            nn.functional.avg_pool2d(x, 2, padding=1, count_include_pad=False),
            nn.functional.avg_pool2d(x, 2, divisor_override=3),
        ]
        return (
            *pooled,
            nn.functional.conv_transpose2d(x, w, stride=2),
            torch.addmm(x[0, 0], x[0, 1], x[0, 0] % 3, alpha=2.0),
        )

    x, w = torch.randint(-(2**50), 2**50, (1, 2, 3, 3)), torch.randint(-5, 5, (2, 1, 3, 3))
    torch.testing.assert_close(compiled(function, fullgraph=True)(x, w), function(x, w), rtol=0, atol=0)


S, T = sympy.symbols("s t", integer=True, positive=True)


@pytest.mark.parametrize(
    "guard",
    [sympy.Ne(S, 9), sympy.Eq(Mod(S, 4), 0), sympy.Ne(FloorDiv(S, 3), T), (S < 2 * T) | ((S > 14) & sympy.Ne(T, 4))],
    ids=str,
)
def test_a_guard_of_the_tracing_is_checked_at_every_size(guard):
    def function(_, x):
        check_traced(guard, dict(zip((S, T), x.raw_shape, strict=True)))
        return [x]

    dims = unwrap(td.Dim("a", min=2, max=20)), unwrap(td.Dim("b", min=2, max=6))
    graph = model_graph(function, dims, [Input("x", TensorType(td.float32, dims))], ["y"], declared="ab")
    checked = Model(get_backend("numpy").compile(graph, make_options(None, None)), "numpy")
    for s, t in np.ndindex(19, 5):
        x = np.zeros((s + 2, t + 2), np.float32)
        if guard.subs(dict(zip((S, T), x.shape, strict=True))):
            assert checked(x)["y"].shape == x.shape
        else:
            with pytest.raises(td.TandemError, match="the exported program needs"):
                checked(x)


def assert_agrees_at_widths(function, widths, *, spoil=lambda x: x):
    layer = type("Layer", (nn.Module,), {"forward": lambda self, x: function(x)})()
    sizes = ({3: Dim.DYNAMIC(min=min(widths), max=max(widths))},)
    model = td.load(export(layer, (torch.randn(2, 3, 8, widths[0]),), dynamic_shapes=sizes), device="numpy")
    for x in (spoil(torch.randn(2, 3, 8, width)) for width in widths):
        np.testing.assert_allclose(model(x)["output"], function(x), atol=1e-5)


@pytest.mark.parametrize(("mode", "antialias"), [("bilinear", False), ("bilinear", True), ("bicubic", True)])
def test_a_scale_that_leaves_an_axis_its_size_copies_it(mode, antialias):
    options = {"scale_factor": 1.0625, "mode": mode, "antialias": antialias}
    assert_agrees_at_widths(lambda x: nn.functional.interpolate(x, **options), [9, 15, 16, 35])


def test_an_infinity_reaches_only_the_points_whose_filter_covers_it():
    def resized(x):
        return nn.functional.interpolate(x, (5, 4), mode="bilinear", antialias=True)

    assert_agrees_at_widths(resized, [13, 30], spoil=lambda x: x.index_fill(3, torch.tensor([2]), math.inf))


def test_pooling_in_ceil_mode_takes_any_width():
    assert_agrees_at_widths(lambda x: nn.functional.max_pool2d(x, 4, 2, 1, ceil_mode=True), [8, 9, 10, 11])


def test_a_scale_that_rounds_is_refused_for_a_dynamic_size():
    with pytest.raises(td.TandemError, match=r"cannot be scaled by 0\.7 exactly"):
        assert_agrees_at_widths(lambda x: nn.functional.interpolate(x, scale_factor=0.7), [8, 11])
