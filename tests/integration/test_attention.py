"""Attention whose scores are never stored: the graph that it becomes, and its kernels against PyTorch in float64."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.nvrtc import compile_manifest
from tandem.backends.gpu.module import as_kernels, program_for
from tandem.backends.protocol import Options
from tandem.compiler.ir.kernel import AttentionKernel, new_axis
from tandem.compiler.ir.symbolic import evaluate, vmax
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.compiler.passes.flash_attention import fuse_attention
from tandem.compiler.passes.raise_composites import raise_composites
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.tile.block_masks import block_masks
from tandem.errors import ProgramError
from tandem.nn.functional import scaled_dot_product_attention
from tests.support import relative_l2

MASKS = {
    "causal": lambda b, h, i, j: j <= i,
    "window": lambda b, h, i, j: (j <= i) & (i - j < 100),
    "band": lambda b, h, i, j: abs(i - j) <= 40 * (h + 1),
    "blocks": lambda b, h, i, j: (i // 150 == j // 150) | (j < 3),
    "future": lambda b, h, i, j: ~(j <= i + 128),
}
SCORES = {"alibi": lambda s, b, h, i, j: s + (j - i) * 0.5 ** (h + 1.0), "capped": lambda s, *_: 2 * s / (1 + abs(s))}
CASES = {
    "plain": ({}, 256, 256, 64, 4),
    "causal": ({"mask": MASKS["causal"]}, 384, 384, 128, 4),
    "window": ({"mask": MASKS["window"]}, 333, 301, 40, 4),
    "alibi": ({"mask": MASKS["causal"], "score": SCORES["alibi"]}, 200, 200, 32, 4),
    "grouped": ({"mask": MASKS["band"], "score": SCORES["capped"]}, 130, 401, 80, 2),
    "empty rows": ({"mask": MASKS["future"]}, 190, 270, 256, 4),
}
"""Options, queries, keys, features, and the heads of keys that serve four of queries."""
INTERPRETED = {"interpreted_sm90": ["window", "alibi"], "interpreted_sm89": ["grouped", "empty rows"]}


def with_gradients(options):
    def attend(q, k, v):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    def both(q, k, v, cotangent):
        weighed = td.grad(lambda *x: td.sum(attend(*x).astype(td.float32) * cotangent), argnums=(0, 1, 2))
        return attend(q, k, v), *weighed(q, k, v)

    return both


def arrays(case, rng, dtype=td.bfloat16):
    _, queries, keys, width, heads = CASES[case]
    own, shared = (2, 4, queries, width), (2, heads, keys, width)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in (own, shared, shared, own)]


def expected(options, *given):
    q, k, v, cotangent = (torch.tensor(x.astype(np.float64), requires_grad=True) for x in given)
    keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ keys.mT / q.shape[-1] ** 0.5
    places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = options.get("score", lambda s, *_: s)(scores, *places)
    seen = options["mask"](*places) if "mask" in options else scores == scores
    result = (scores.where(seen, -1e9).softmax(-1) * seen) @ values
    return [x.detach() for x in (result, *torch.autograd.grad(result, (q, k, v), cotangent))]


def fused_graph(graph):
    target = Cuda().target(td.float32)
    return fuse_attention(simplify(decompose_unsupported(raise_composites(graph), target)), target)


def fused_kernels(program):
    return [call.kernel for call in program.calls if isinstance(call.kernel, AttentionKernel)]


@pytest.mark.parametrize("case", CASES)
def test_the_fused_graph_means_the_same(case, rng):
    given, options = arrays(case, rng), CASES[case][0]
    graph = fused_graph(td.jit(with_gradients(options)).graph(*given))
    assert "Attend(softmax=True" in str(graph)
    results, _ = get_backend("numpy").compile(graph, Options()).run(given, {})
    assert max(map(relative_l2, results, expected(options, *given))) < 8e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", ["cuda", "cuda_mma"], indirect=True)
def test_results_and_gradients(device, case, dtype, rng):
    given, options = arrays(case, rng, getattr(td, dtype)), CASES[case][0]
    results = td.jit(with_gradients(options), device=device)(*given)
    assert max(map(relative_l2, results, expected(options, *given))) < (8e-3 if dtype == "bfloat16" else 1e-3)


@pytest.mark.parametrize(
    ("device", "case"),
    [(x, case) for x, cases in INTERPRETED.items() for case in cases],
    indirect=["device"],
)
def test_the_tile_programs_of_tensor_cores(device, case, rng):
    given, options = arrays(case, rng, td.float16), CASES[case][0]
    results = td.jit(with_gradients(options), device=device)(*given)
    assert max(map(relative_l2, results, expected(options, *given))) < 1e-3


@pytest.mark.kernels
@pytest.mark.parametrize("case", ["window", "alibi", "empty rows"])
@pytest.mark.parametrize(
    "device", ["interpreted_portable", "opencl_graph", "opencl_gpu_schedules", "cuda"], indirect=True
)
def test_float32_is_one_kernel_on_any_device(device, case, rng):
    given, options = arrays(case, rng, td.float32), CASES[case][0]
    f = td.jit(lambda *x: scaled_dot_product_attention(*x, enable_gqa=True, **options), device=device)
    assert relative_l2(f(*given[:3]), expected(options, *given)[0]) < 1e-6
    assert f.stats.launches == 1


@pytest.mark.parametrize("device", ["opencl_graph", "cuda", "cuda_mma"], indirect=True)
def test_one_compilation_serves_any_length_with_a_mask_from_data(device, rng):
    def attend(x, kept):
        return scaled_dot_product_attention(x, x, x, kept[:, None, None], is_causal=True)

    length = td.Dim("length", max=700)
    f = td.jit(attend, device=device, dtype="bf16", dims={"x": {2: length}, "kept": {1: length}})
    for n in (0, 1, 65, 700):
        x, kept = rng.standard_normal((30, 2, n, 24), np.float32), rng.random((30, n)) < 0.7
        assert relative_l2(f(x, kept), td.jit(attend, device="numpy")(x, kept)) < 1e-2


PADDINGS = {
    "least float": lambda kept: {"attn_mask": td.where(kept, 0.0, -3.38e38)},
    "-1e9 as a score": lambda kept: {"score": lambda s, *_: td.where(kept, s, -1e9)},
    "integers": lambda kept: {"attn_mask": ((1 - kept.astype(td.int32)) * -(10**9)).astype(td.float32)},
    "a product": lambda kept: {"attn_mask": (kept.astype(td.float32) - 1) * 2.0**40},
}


def padded_case(rng, padding):
    """A function and its inputs. The first 70 queries of one text see no key, as when it is padded on the left."""
    given = arrays("plain", rng)
    kept = np.tri(256, dtype=bool) & (np.arange(256) >= np.reshape([70, 0], (2, 1, 1, 1)))
    function = td.jit(lambda kept, *x: with_gradients(PADDINGS[padding](kept))(*x))
    return function, (kept, *given)


@pytest.mark.parametrize(
    "padding", [x if x == "least float" else pytest.param(x, marks=pytest.mark.full) for x in PADDINGS]
)
def test_a_row_that_a_huge_number_masks_keeps_its_gradient(padding, rng):
    function, given = padded_case(rng, padding)
    graph = function.graph(*given)
    fused = fused_graph(graph)
    assert "SplitLogSumExp" in str(fused)
    actual, wanted = (get_backend("numpy").compile(x, Options()).run(given, {})[0] for x in (fused, graph))
    assert max(map(relative_l2, actual, wanted)) < 8e-3
    program = program_for(graph, Cuda(), td.float32, "graph")
    assert len(fused_kernels(program)) == 4
    assert all(x.startswith(b"\x7fELF") for x in compile_manifest(as_kernels(program, Cuda()), 90))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_such_a_row_on_a_gpu(device, padding, dropout, rng):
    _, given = padded_case(rng, padding)
    results = []
    for name in (device, "numpy"):
        td.random.seed(1)
        function = lambda kept, *x: with_gradients(PADDINGS[padding](kept) | {"dropout_p": dropout})(*x)  # noqa: E731
        results.append([x.numpy() for x in td.jit(function, device=name)(*given)])
    assert max(map(relative_l2, *results)) < 1e-2


def test_a_training_step_stores_no_scores_and_compiles():
    given = [np.zeros((1, 4, 2048, 64), td.bfloat16)] * 4
    program = program_for(td.jit(with_gradients(CASES["alibi"][0])).graph(*given), Cuda(), td.float32, "auto")
    assert vmax(program.costs.arena) < 2048 * 2048
    assert [len(kernel.scores) for kernel in fused_kernels(program)].count(2) == 2 == len(fused_kernels(program)) - 2
    assert all(x.startswith(b"\x7fELF") for x in compile_manifest(as_kernels(program, Cuda()), 90))


@pytest.mark.parametrize("name", MASKS)
def test_what_is_said_of_a_block_holds_for_all_of_it(name):
    f, x = (
        td.jit(lambda x: scaled_dot_product_attention(x, x, x, mask=MASKS[name])),
        np.zeros((1, 2, 1280, 8), td.float16),
    )
    (kernel,) = fused_kernels(program_for(f.graph(x), Cuda(), td.float32, "auto"))
    row, key, score_mod = new_axis("row0", 1280), new_axis("key0", 1280), kernel.score_mod
    (mask,) = block_masks(score_mod, {kernel.rows: (row, row + 31), score_mod.columns: (key, key + 15)}, -np.inf)
    seen = np.broadcast_to(MASKS[name](0, 1, *np.ogrid[:1280, :1280]), (1280, 1280)).reshape(40, 32, 80, 16)
    points = [{row: 32 * i, key: 16 * j, kernel.axes[0]: 1} for i, j in np.ndindex(40, 80)]
    low, high = (np.reshape([evaluate(end, point) >= 0 for point in points], (40, 80)) for end in mask.margin)
    np.testing.assert_array_equal([low, high], [seen.all((1, 3)), seen.any((1, 3))])


@pytest.mark.parametrize("kind", ["mask", "score"])
def test_grouped_queries_with_a_function_that_closes_over_a_tensor(kind, rng):
    q, k, v = (rng.standard_normal((2, heads, 5, 8), np.float32) for heads in (4, 2, 2))
    extra = rng.standard_normal((2, 1, 1, 5)) > -0.5 if kind == "mask" else rng.standard_normal((4, 5, 5), np.float32)
    function = {kind: (lambda *_: extra) if kind == "mask" else lambda scores, *_: scores + extra}
    actual = td.jit(lambda *x: scaled_dot_product_attention(*x, enable_gqa=True, **function), device="numpy")(q, k, v)
    wanted = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v, extra)), enable_gqa=True)
    assert relative_l2(actual, wanted) < 1e-5


def test_dropout_stores_only_its_mask():
    graph = td.jit(lambda x: scaled_dot_product_attention(x, x, x, dropout_p=0.1)).graph(np.ones((1, 4, 1024, 64), "f"))
    program = program_for(graph, Cuda(), td.bfloat16, "graph")
    assert fused_kernels(program) and program.costs.arena < 1.5 * 4 * 1024**2


@pytest.mark.parametrize("name", ["mask", "score"])
def test_an_array_in_place_of_a_function_is_refused(name):
    with pytest.raises(ProgramError, match="give an array as `attn_mask`"):
        scaled_dot_product_attention(*np.ones((3, 1, 2, 9, 8), np.float32), **{name: np.tri(9, dtype=bool)})
