from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.compiler.ir.symbolic import Dim, evaluate
from tandem.compiler.memory.tetris import Piece, pack

N, M = Dim("n", max=50), Dim("m", min=1, max=9)
pieces = st.builds(
    lambda first, span, term, factor: Piece(first, first + span, term * factor),
    st.integers(0, 8),
    st.integers(0, 3),
    st.sampled_from([1, N, N * N, N * M, M, (N + 7) // 8]),
    st.integers(1, 9),
)


@settings(max_examples=20)
@given(st.lists(pieces, min_size=1, max_size=10), st.integers(0, 50), st.integers(1, 9))
def test_pieces_alive_together_never_overlap(pieces, n, m):
    packing, at = pack(pieces), lambda size: evaluate(size, {N: n, M: m})
    placed = [
        (piece, at(offset), at(offset + piece.size)) for piece, offset in zip(pieces, packing.offsets, strict=True)
    ]
    assert all(0 <= start <= end <= at(packing.size) for _, start, end in placed)
    for (a, a_start, a_end), (b, b_start, b_end) in combinations(placed, 2):
        assert a.last < b.first or b.last < a.first or max(a_start, b_start) >= min(a_end, b_end)
    alive = [sum(at(piece.size) for piece in pieces if piece.first <= step <= piece.last) for step in range(12)]
    assert max(map(at, packing.peaks)) == max(alive)


def test_multiples_of_one_term_pack_exactly():
    assert pack([Piece(0, 1, 5 * N), Piece(1, 2, 3 * N), Piece(2, 3, 5 * N), Piece(3, 3, 3 * N)]).size == 8 * N


def test_sizes_that_cannot_be_compared_share_space():
    size = pack([Piece(0, 0, N * N), Piece(1, 1, 20 * N)]).size
    assert [evaluate(size, {N: n}) for n in (2, 50)] == [40, 2500]


def test_nested_lifetimes_pack_as_a_stack():
    """As the activations of a deep network do, which are kept for its gradient."""
    assert pack([Piece(i, 5999 - i, (1 + i % 3) * (N * M - N)) for i in range(3000)]).size == 6000 * (N * M - N)
