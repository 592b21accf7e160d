from hypothesis import given
from hypothesis import strategies as st

from tandem.compiler.measured import Measured, ceiling, measured
from tandem.compiler.symbolic import Dim, evaluate, excess, highest, lowest

N = Dim("n", min=1, max=12)
OUTER = Measured.up_to("outer", N)
INNER = Measured.up_to("inner", OUTER)
sizes = st.recursive(
    st.sampled_from([N, OUTER, INNER, 1, 3, -2]),
    lambda parts: st.one_of(
        st.builds(lambda a, b: a - b, parts, parts),
        st.builds(lambda a, b: a * b, parts, parts),
        st.builds(lambda a, b: a // 3 + excess(b), parts, parts),
    ),
    max_leaves=6,
)


@given(sizes, st.lists(st.integers(0, 11), min_size=3, max_size=3).map(sorted))
def test_no_value_passes_its_bounds_or_its_ceiling(size, values):
    point = {INNER: values[0], OUTER: values[1], N: max(values[2], 1)}
    assert not measured(ceiling(size))
    assert lowest(size) <= evaluate(size, point) <= min(highest(size), evaluate(ceiling(size), point))


def test_a_ceiling_follows_the_dims():
    assert ceiling(4 * INNER * OUTER + N) == 4 * N * N + N
