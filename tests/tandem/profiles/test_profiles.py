import json
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import onnx
import pytest

import tandem as td
from tandem.errors import ConfigError
from tandem.profiles.trace import slice_times
from tests.support import as_perfetto_reads, assert_close, small_encoder


@pytest.mark.parametrize("device", ["opencl", "emulated_grid", "cuda_graph", "cuda_single", "cuda_grid"], indirect=True)
def test_parts_count_their_runs_bytes_and_operations(device, rng, tmp_path):
    @td.jit(device=device, profile=True)
    def f(x, w):
        return td.for_loop(7, lambda i, x: td.softmax(x @ w, 0), x)

    x, w = expected, _ = rng.standard_normal((2, 24, 24), np.float32)
    for _ in range(7):
        expected = (e := np.exp(expected @ w)) / e.sum(0)
    f(x, w)
    assert_close(f(x, w), expected, 1e-4)
    profile = f.stats.profile
    (product,) = (part for part in profile.parts if part.kind == "contraction")
    assert (product.runs, product.shape, product.name) == (7, "24×24×24", "test_profiles.py:19 <lambda>")
    assert (product.nbytes, product.operations) == (7 * 3 * 4 * 24**2, 7 * 2 * 24**3)
    assert 0 < product.seconds < profile.seconds
    assert product.efficiency > 0
    _, trace = profile.save(tmp_path / "r.html")
    slices = [(x["tid"], *as_perfetto_reads(x)) for x in json.loads(trace.read_bytes())["traceEvents"][1:]]
    assert len(slices) == len(profile.parts)
    assert all(a[0] < b[0] or a[2] <= b[1] for a, b in pairwise(slices))


def test_a_slice_keeps_its_nanoseconds_through_perfettos_truncation(rng):
    for start, length in (10 ** rng.uniform(0, 12, (20_000, 2))).astype(np.int64).tolist():
        assert as_perfetto_reads(json.loads(json.dumps(slice_times(start, start + length)))) == (start, start + length)


def test_names_stay_text(tmp_path):
    model, name = small_encoder(), "</td><script>alert(1)</script>\x1b[2J\"'&"
    model.graph.node[-1].name = name
    onnx.save(model, tmp_path / "m.onnx")
    (compiled := td.load(tmp_path / "m.onnx", device="opencl", profile=True))([[1, 2]], [[1, 1]])
    page, trace = compiled.stats.profile.save(tmp_path / "r.html")
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page.read_text(encoding="utf-8"))
    assert {"table", "circle", "rect"} <= tags
    assert "script" not in tags
    assert name.replace("\x1b", "\\x1b") in texts
    assert "\x1b" not in str(compiled.stats.profile)
    assert name in [event["name"] for event in json.loads(trace.read_bytes())["traceEvents"]]


def test_a_call_that_runs_nothing(tmp_path):
    (f := td.jit(td.exp, device="opencl", profile=True))(np.ones(0, np.float32))
    assert "0 parts" in str(f.stats.profile)
    assert all(path.exists() for path in f.stats.profile.save(tmp_path / "r.html"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "numpy"}, "choose cuda, opencl or sim"),
        ({"device": "opencl", "mode": "single"}, "cannot read a clock"),
    ],
)
def test_what_cannot_be_profiled(options, message):
    with pytest.raises(ConfigError, match=message):
        td.jit(td.exp, profile=True, **options)(1.0)
