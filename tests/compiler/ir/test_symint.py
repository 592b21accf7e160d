"""A SymInt computes as the integer that it stands for, and compares by value."""

import operator
import pickle

import numpy as np
import pytest

from tandem.compiler.ir.symbolic import Question, evaluate
from tandem.compiler.ir.symint import Dim, SymInt, unwrap, with_symints, wrap
from tandem.errors import ProgramError
from tandem.frontend.tensor import tracing

N, M = Dim("n", min=1, max=9), Dim("m", min=2, max=5)
OPERATORS = ["add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge"]


def value_of(result, n, m):
    sizes = {N.expr: n, M.expr: m}
    return evaluate(result.margin, sizes) >= 0 if isinstance(result, Question) else evaluate(unwrap(result), sizes)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    "operands",
    [lambda n, m: (n, m), lambda n, m: (2 * n - 1, 3), lambda n, m: (7, n + m), lambda n, m: (-n, np.int64(4))],
)
def test_operators_agree_with_those_of_integers(name, operands):
    with tracing():
        result = getattr(operator, name)(*operands(N, M))
    assert isinstance(result, SymInt | Question | int)
    for n in range(1, 10):
        for m in range(2, 6):
            assert value_of(result, n, m) == getattr(operator, name)(*operands(n, m))


def test_outside_a_trace_sizes_are_equal_only_if_they_are_the_same():
    assert [size in (N, M) for size in (3, Dim("n", min=1, max=9), N + 1)] == [False, True, False]
    assert N != M


@tracing()
def test_python_can_branch_only_on_what_the_ranges_settle():
    assert N and N != 0 and N + M == M + N and N - N == 0
    assert (N == 10, N == "n") == (False, False)
    with pytest.raises(ProgramError, match="whether n == 1 depends on a dynamic size"):
        bool(N == 1)
    for convert in (int, float, range, lambda n: n / 2, lambda n: 0.5 * n):
        with pytest.raises(ProgramError, match="not known until the program runs"):
            convert(N)


def test_wrapping_goes_through_containers_and_back():
    raw = (3, [N.expr, 2 * M.expr], "text")
    three, (n, twice), text = wrapped = wrap(raw)
    assert (three, type(n), n.name, n.min, n.max, type(twice), text) == (3, Dim, "n", 1, 9, SymInt, "text")
    assert unwrap(wrapped) == raw and unwrap(slice(n, None)).start is n.expr
    assert wrap(2 * M.expr) is twice
    assert {N: 1}[pickle.loads(pickle.dumps(N))] == 1


def test_a_users_function_takes_symints_and_gives_expressions():
    size, is_symint = with_symints(lambda a, b: (a + b, isinstance(b, SymInt)))(N.expr, b=M.expr)
    assert (type(size), is_symint) == (type(N.expr + M.expr), True)
