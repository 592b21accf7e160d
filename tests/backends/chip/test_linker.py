"""A kernel that does not fit the chip falls back alone."""

from collections import Counter

import numpy as np

import tandem as td
from tandem.backends.chip.codegen.ir import TooLarge
from tandem.backends.chip.link import linker
from tandem.compiler.ir.kernel import AttentionKernel
from tandem.nn.functional import scaled_dot_product_attention
from tandem.runtime.runner import make_options
from tests.support import assert_close, run


def spy_on_code_generation(monkeypatch, tmp_path, refuses=lambda kernel: False):
    """Gives how often each kernel's code has been generated."""
    generate, seen = linker.subroutine, Counter()

    def subroutine(kernel, *rest):
        seen[kernel] += 1
        if refuses(kernel):
            raise TooLarge("scratchpad")
        return generate(kernel, *rest)

    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    monkeypatch.setattr(linker, "subroutine", subroutine)
    return seen


def families(function, *arguments, chip=None):
    graph = td.jit(function).graph(*arguments)
    sections = linker.compile_binary(graph, make_options(None, chip)).sections
    return [section.kind for section in sections if section.kind != "control"]


def test_one_attention_is_materialized_and_the_other_stays_fused(monkeypatch, tmp_path, rng):
    def function(x, y):
        return scaled_dot_product_attention(x, x, x), scaled_dot_product_attention(y, y, y, is_causal=True)

    seen = spy_on_code_generation(
        monkeypatch, tmp_path, lambda kernel: isinstance(kernel, AttentionKernel) and kernel.key.extent == 67
    )
    x, y = (rng.standard_normal((2, length, 16)).astype(td.bfloat16) for length in (65, 67))
    for actual, expected in zip(run("sim", function, x, y), run("numpy", function, x, y), strict=True):
        assert_close(actual, expected, 0.02)
    assert set(seen.values()) == {1}
    assert families(function, x, y) == ["attention", "contraction", "row", "contraction"]


def chain(x, length):
    for i in range(length // 2):
        x = td.tanh(x) + i / 16
    return x


def test_one_long_kernel_is_cut_and_the_other_stays_whole(monkeypatch, tmp_path, rng):
    def function(x, y):
        return chain(x, 40), chain(y, 40)

    seen = spy_on_code_generation(monkeypatch, tmp_path, lambda x: x.columns.extent == 7 and len(x.body) > 40)
    x, y = (rng.standard_normal(length, np.float32) for length in (7, 9))
    for actual, expected in zip(run("sim", function, x, y), run("numpy", function, x, y), strict=True):
        assert_close(actual, expected, 1e-5)
    assert set(seen.values()) == {1}
    assert Counter(kernel.columns.extent for kernel in seen) == {7: 3, 9: 1}


def test_a_kernel_longer_than_instruction_ram_is_cut(rng):
    x, chip = rng.standard_normal(50, np.float32), td.ChipConfig(instruction_words=256)
    assert_close(run("sim", lambda x: chain(x, 180), x, chip=chip), run("numpy", lambda x: chain(x, 180), x), 1e-5)
    assert len(families(lambda x: chain(x, 180), x, chip=chip)) > 1
