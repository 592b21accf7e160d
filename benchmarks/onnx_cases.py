"""ONNX's own node tests on opencl and sim. With `--write`, it rewrites docs/onnx.md from the run."""

import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tandem as td
from benchmarks.common import Results
from tandem.backends import CHIPS
from tandem.compiler.ir.dtypes import FLOATS
from tandem.onnx import Backend

TARGETS = {"opencl": 0.8, "sim": 0.7}
PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"


@cache
def cases():
    """Those whose inputs and outputs are tensors of numbers or booleans, by name."""
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    ports = {
        case.name: [x.type.tensor_type for x in (*case.model.graph.input, *case.model.graph.output)] for case in found
    }
    return {
        x.name: x for x in found if all(port.elem_type not in (0, onnx.TensorProto.STRING) for port in ports[x.name])
    }


def outcome(name, device):
    """passed, refused or wrong, and why. Any error but Tandem's own is raised."""
    case = cases()[name]
    try:
        prepared = Backend.prepare(case.model, device)
        for sides in case.data_sets:
            inputs, expected = (
                [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in side]
                for side in sides
            )
            for ours, theirs in zip(prepared.run(inputs), expected, strict=True):
                floor = case.atol
                if device in CHIPS and theirs.dtype in FLOATS:
                    sizes = np.abs(theirs.astype(np.float64))
                    floor = max(floor, 1e-4 * sizes[np.isfinite(sizes)].max(initial=0))
                Runner.assert_similar_outputs([theirs], [ours], case.rtol, floor)
    except td.TandemError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    return "passed", ""


def operator_of(name):
    """A case that is written out as its function counts with the operator that it defines."""
    nodes = cases().get(name.partition("_expanded")[0], cases()[name]).model.graph.node
    return nodes[-1].op_type


def page(table):
    totals, passed = Counter(map(operator_of, cases())), defaultdict(Counter)
    for device, outcomes in table.items():
        passed[device].update(operator_of(name) for name, (kind, _) in outcomes.items() if kind == "passed")
    whole = [x for x in sorted(totals) if all(passed[device][x] == totals[x] for device in table)]
    none = [x for x in sorted(totals) if not any(passed[device][x] for device in table)]
    rows = [(x, totals[x], *(passed[device][x] for device in table)) for x in sorted(totals.keys() - {*whole, *none})]
    sums = [
        f"{(count := passed[device].total()):,} ({count / totals.total():.1%}) pass on `{device}`" for device in table
    ]
    lines = [
        "# ONNX operators",
        f"`python -m benchmarks.onnx_cases --write` makes this page from the node tests of onnx {onnx.__version__}. "
        f"Of the {totals.total():,} cases whose inputs and outputs are tensors of numbers or booleans, "
        f"{' and '.join(sums)}. Every other is refused with an error. The tolerances are each case's own, and on `sim` "
        "an absolute one of 1e-4 of the largest output. "
        "[Models](models.md#onnx) has the limits of all operators, and "
        "[Quantisation](quantization.md#quantised-onnx-models) lists those of `com.microsoft`.",
        "## Every case passes",
        f"{', '.join(whole)}.",
        "## Some cases are refused",
    ]
    text = [textwrap.fill(line, 120, break_on_hyphens=False) for line in lines]
    grid = [("operator", "cases", *table), ("---",) * (2 + len(table)), *rows]
    text += ["\n".join(f"| {' | '.join(map(str, row))} |" for row in grid), "## Every case is refused"]
    return "\n\n".join([*text, textwrap.fill(f"{', '.join(none)}.", 120)]) + "\n"


def main(*options):
    results, names, table = Results(f"ONNX {onnx.__version__}, {len(cases()):,} node tests"), list(cases()), {}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for device, target in TARGETS.items():
            table[device] = dict(zip(names, pool.map(outcome, names, [device] * len(names), chunksize=8), strict=True))
            kinds = Counter(kind for kind, _ in table[device].values())
            wrong = [name for name, (kind, _) in table[device].items() if kind == "wrong"]
            results.add(f"passed on {device}", kinds["passed"] / len(names), ".1%", at_least=target)
            results.add(f"wrong on {device}", len(wrong), "d", at_most=0, detail=" ".join(wrong))
    if "--write" in options and not results.missed:
        PAGE.write_text(page(table), encoding="utf-8")
    results.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
