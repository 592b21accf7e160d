"""The CUDA kernels compile, which needs no GPU."""

import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.nvrtc import compile_manifest, compile_source
from tandem.backends.gpu.dialect import device_code
from tandem.backends.gpu.module import generate
from tandem.model import import_graph, locate
from tests.support import MINILM


def compiled(graph, dialect, precision):
    manifest, _ = generate(graph, dialect, precision)
    cubins = compile_manifest(manifest, dialect.architecture)
    for variant, cubin in zip(manifest.variants, cubins, strict=True):
        assert cubin.startswith(b"\x7fELF")
        assert variant.name.encode() in cubin
        assert variant.shared_bytes <= dialect.shared_limit
    return "".join(variant.source for variant in manifest.variants)


@pytest.mark.parametrize("precision", [td.float32, td.bfloat16])
def test_a_whole_model(precision):
    source = compiled(import_graph(locate(MINILM)), Cuda(), precision)
    assert ("wgmma" in source) == (precision == td.bfloat16)
    assert "encoder_layer_0_attention_output_LayerNorm" in source


@pytest.mark.parametrize("dialect", [Cuda(75, 40, 64 << 10), Cuda(86, 84, 99 << 10), Cuda()], ids=repr)
def test_every_family_and_type(dialect):
    def function(x, n):
        half, wide = x.astype(td.float16), x.astype(td.float64)
        products = [half.T @ half, half @ half.T, wide @ wide.T, n @ n.T]
        return [*products, td.softmax(wide, 0), td.argmax(x, 1), x[n], n.astype(td.uint16) // 3, td.erf(x) > td.log(x)]

    graph = td.jit(function).graph(np.ones((33, 50), np.float32), np.ones((3, 5), np.int64))
    source = compiled(graph, dialect, td.float32)
    assert ["mma.sync" in source, "wgmma" in source] == [dialect.architecture == x for x in (86, 90)]


def test_the_kernels_that_steer_a_graph():
    assert b"go_on" in compile_source(device_code("cuda/conditional_nodes.cuh"), 90)


def test_offsets_widen_when_a_range_needs_it():
    def source(rows):
        f = td.jit(td.exp, dims={"x": {0: td.Dim("rows", max=rows)}})
        return compiled(f.graph(np.ones((1, 131072), np.float32)), Cuda(), td.float32)

    assert "_tile(i32 tile" in source(100)
    assert "_tile(i64 tile" in source(16385)


@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [
        (90, td.int8, "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8"),
        (80, td.int8, "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"),
        (89, td.float8_e4m3fn, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        (120, td.float8_e5m2, "mma.sync.aligned.m16n8k32.row.col.f32.e5m2.e5m2.f32"),
    ],
)
def test_each_row_of_the_table_reaches_the_tensor_cores(architecture, dtype, instruction):
    x = np.zeros((100, 300), dtype)
    graph = td.jit(lambda a, b: td.matmul(a, b.T, dtype=td.int32 if dtype == td.int8 else td.float32)).graph(x, x)
    assert instruction in compiled(graph, Cuda(architecture, shared_limit=99 << 10), td.float32)


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 120])
def test_attention_written_by_hand_is_one_kernel(architecture):
    def attend(q, k, v):
        scores = q @ k.mT / 8
        weights = td.exp(scores - td.max(scores, -1, keepdims=True))
        return weights / td.sum(weights, -1, keepdims=True) @ v

    graph = td.jit(attend).graph(*[np.zeros((2, 4, 500, 64), td.float16)] * 3)
    dialect = Cuda(architecture, shared_limit=(227 if architecture == 90 else 64) << 10)
    assert compiled(graph, dialect, td.float32).count("__global__") == 1
