"""Each TFLite operator against LiteRT's reference kernels."""

import re
from pathlib import Path

import pytest

from tandem.tflite.operators import OPERATORS, QUANTIZED
from tests.tandem.tflite.cases import CASES
from tests.tandem.tflite.files import Random, compare

QUICK = {
    "numpy": ".",
    "cuda": ".",
    "sim": r"-int8|conv-strided|streaming|loop",
    "opencl": r"^(depthwise-uint8|fully_connected-int8|arithmetic-ADD-int8|quantize_ties-int8)",
}


def runs():
    for device, quick in QUICK.items():
        for name in CASES:
            yield pytest.param(device, name, marks=[] if re.search(quick, name) else [pytest.mark.full])


@pytest.mark.parametrize(("device", "name"), [*runs()], indirect=["device"])
def test_operator(tmp_path, device, name):
    case = CASES[name]
    compare(tmp_path, device, *case.graphs(Random(case.dtype)), **case.limits)


@pytest.mark.full
@pytest.mark.parametrize("name", CASES)
def test_other_scales_and_zero_points(tmp_path, name):
    case = CASES[name]
    for seed in range(1, 20):
        compare(tmp_path, "numpy", *case.graphs(Random(case.dtype, seed)), **case.limits)


def test_every_operator_has_a_case():
    tested = {"float32": set(), "int8": set(), "uint8": set()}
    for case in CASES.values():
        tested[case.dtype].update(x[0] for graph in case.graphs(Random(case.dtype)) for x in graph.operations)
    on_codes = tested["int8"] | tested["uint8"]
    assert OPERATORS.keys() == tested["float32"] | on_codes
    assert {name for name, operator in QUANTIZED.items() if operator is not OPERATORS[name]} <= on_codes


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[3] / "docs/tflite.md").read_text(encoding="utf-8")

    def listed(heading):
        return set(re.findall(r"\w+", page.split(f"\n### {heading}\n")[1].split("\n#")[0]))

    assert listed("Also on quantised tensors") == QUANTIZED.keys()
    assert listed("Not on quantised tensors") == OPERATORS.keys() - QUANTIZED.keys()
