from hypothesis import given
from hypothesis import strategies as st

from tandem.compiler.ir.symbolic import Dim, evaluate, positive_part, vmax, vmin
from tandem.compiler.ir.unbacked import Unbacked, unbacked, upper_bound

N = Dim("n", min=1, max=12)
OUTER = Unbacked.up_to("outer", N)
INNER = Unbacked.up_to("inner", OUTER)
sizes = st.recursive(
    st.sampled_from([N, OUTER, INNER, 1, 3, -2]),
    lambda parts: st.one_of(
        st.builds(lambda a, b: a - b, parts, parts),
        st.builds(lambda a, b: a * b, parts, parts),
        st.builds(lambda a, b: a // 3 + positive_part(b), parts, parts),
    ),
    max_leaves=6,
)


@given(sizes, st.lists(st.integers(0, 11), min_size=3, max_size=3).map(sorted))
def test_no_value_passes_its_bounds_or_its_ceiling(size, values):
    point = {INNER: values[0], OUTER: values[1], N: max(values[2], 1)}
    assert not unbacked(upper_bound(size))
    assert vmin(size) <= evaluate(size, point) <= min(vmax(size), evaluate(upper_bound(size), point))


def test_a_ceiling_follows_the_dims():
    assert upper_bound(4 * INNER * OUTER + N) == 4 * N * N + N
