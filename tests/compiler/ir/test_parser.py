"""Graphs print, and the text parses back to the same graph."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.reference import Interpreter
from tandem.compiler.ir.graph import Graph, verify
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import Constant, Identity
from tandem.errors import ProgramError
from tests.random_programs import RandomProgram
from tests.support import assert_close


def constants_of(graph):
    for node in graph.nodes:
        if isinstance(node.op, Constant):
            yield node.op
        for region in getattr(node.op, "regions", ()):
            yield from constants_of(region)


def reparsed(graph):
    parsed = parse_graph(str(graph), constants_of(graph))
    verify(parsed)
    assert (str(parsed), parsed.fingerprint, parsed.dims) == (str(graph), graph.fingerprint, graph.dims)
    return parsed


def test_handwritten_text_gets_its_types():
    graph = parse_graph("""
        dim n 1:300
        %x: float32[n, 2] = Input('x')
        # A comment.
        %w: float32[2, 2] = Constant([1, -0.5, -inf, 0.1])
        %y = MatMul(full_precision=True) %x %w  # 'a "layer" (of %one)'
        %half = Slice(axis=0, start=0, step=2, length=(n + 1) // 2) %y
        %sum = Reduce(Fn.ADD, 1) %half
        output 'y' %sum
    """)
    assert_expected_inline(
        str(reparsed(graph)),
        """\
dim n 1:300
%0: float32[n, 2] = Input('x')
%1: float32[2, 2] = Constant([1.0, -0.5, -inf, 0.1])
%2: float32[n, 2] = MatMul(full_precision=True) %0 %1  # 'a "layer" (of %one)'
%3: float32[((n + 1) // 2), 2] = Slice(axis=0, start=0, step=2, length=((n + 1) // 2)) %2
%4: float32[((n + 1) // 2)] = Reduce(Fn.ADD, axis=1) %3
output 'y' %4""",
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, rng):
    program = RandomProgram(seed)
    *_, inputs = program.inputs(rng)
    interpreter = Interpreter(reparsed(td.jit(program.trace, dims=program.dims).graph(*inputs)))
    outputs, _ = interpreter.run(inputs, interpreter.signature.bind([x.shape for x in inputs]))
    for actual, expected in zip(outputs, program.expected(*inputs), strict=True):
        assert_close(actual, expected, 1e-4)


def test_regions_unbacked_sizes_and_odd_names(rng):
    def function(x):
        def step(i, total):
            return td.cond(total > 0, lambda: total - x[: i + 1].sum(), lambda: total + 1)

        return td.for_loop(x.shape[0], step, td.zeros(()))

    x = rng.standard_normal(7, np.float32)
    f = td.jit(function, device="numpy", dims={"x": {0: td.Dim("past + 1", min=1, max=9)}})
    graph = reparsed(f.graph(x))
    assert "region 1 (" in str(graph) and " <= " in str(graph) and "as 'past + 1'" in str(graph)
    assert_close(Interpreter(graph).run([x], {graph.dims[0]: 7})[0][0], f(x), 0)


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16, td.float32, td.float64, td.int64, td.uint64, bool])
def test_constants_keep_their_bits(dtype, rng):
    array = rng.integers(2 if dtype is bool else 256, size=9 * np.dtype(dtype).itemsize, dtype=np.uint8).view(dtype)
    graph = td.jit(lambda: td.asarray(array)).graph()
    assert reparsed(graph).outputs[0].op.array.tobytes() == array.tobytes()


def test_a_nan_with_a_payload_has_a_fingerprint_of_its_own():
    nans = np.array([0x7FC00000, 0x7FC00001], np.uint32).view(np.float32)
    assert len({td.jit(lambda x=x: td.asarray(x)).graph().fingerprint for x in nans.reshape(2, 1)}) == 2


class Flavour(Enum):
    SWEET = 1


@dataclass(frozen=True)
class Topping:
    grams: float


@dataclass(frozen=True)
class Novel(Identity):
    flavour: Flavour
    toppings: tuple[Topping, ...]
    body: Graph | None = None


def test_a_new_operator_needs_no_code():
    text = """\
region 0 () {
  %0: bool[] = Input('a')
  output '0' %0
}
%0: int8[3] = Input('x')
%1: int8[3] = Novel(Flavour.SWEET, toppings=(Topping(grams=-0.5),), body=region[0]) %0
output 'y' %1"""
    graph = parse_graph(text)
    assert graph.outputs[0].op.toppings == (Topping(-0.5),)
    assert str(graph) == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = Elementwise(Fn.EXP) %z", "'%z' is not defined"),
        ("%y = Exponential() %x", "'Exponential' is not defined"),
        ("%y: float32[4] = Elementwise(Fn.EXP) %x", r"its type is float32\[3\]"),
        ("%y = Reshape((m,)) %x", "the size m is not declared"),
        ("%y = Reshape((5,)) %x", "cannot reshape"),
        ("%y = Reshape((print(1),)) %x", "'print' is not defined"),
        ("%x = Elementwise(Fn.EXP) %x", "defined twice"),
        ("y = x", "no symbol, region, node or output"),
    ],
)
def test_an_error_names_its_line(line, message):
    with pytest.raises(ProgramError, match=f"line 2 of the graph.*{message}"):
        parse_graph(f"%x: float32[3] = Input('x')\n{line}")
