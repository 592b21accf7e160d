"""Words that find faults in floating-point logic."""

import numpy as np

EDGES = np.array(
    [
        *(0, 1, 2, 31, 32, 0x007FFFFF, 0x00800000, 0x00800001, 0x00FFFFFF, 0x01000001, 0x33000000, 0x33000001),
        *(0x387FE000, 0x38800000, 0x3F7FFFFF, 0x3F800000, 0x3F800001, 0x3FC00000, 0x3FFFFFFF, 0x42FE0000, 0x42FFFFFF),
        *(0x42FC0000, 0x43000000, 0x43800000, 0x477FE000, 0x477FF000, 0x4EFFFFFF, 0x4F000000, 0x7E800000, 0x7E800001),
        *(0x7F7F8000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF),
    ],
    np.uint32,
)


def hard_words(rng, count):
    """Returns edge values, random bits, numbers near the range ends, and short significands that tie and cancel."""
    bits = rng.integers(2**32, size=count, dtype=np.uint32)
    sign, fraction = bits & 2**31, bits & (2**23 - 1)
    kept = rng.integers(24, size=count, dtype=np.uint32)
    short = (fraction >> kept << kept) - rng.integers(2, size=count, dtype=np.uint32) & (2**23 - 1)

    def around(*exponents, spread):
        chosen = rng.choice(exponents, count) + rng.integers(-spread, spread + 1, count)
        return chosen.clip(0, 254).astype(np.uint32) << 23

    kinds = [
        sign | rng.choice(EDGES, count),
        bits,
        sign | around(127, spread=8) | fraction,
        sign | around(127, spread=1) | short,
        sign | around(127, spread=30) | short,
        sign | around(1, 64, 190, 254, spread=2) | short,
    ]
    return np.choose(rng.integers(len(kinds), size=count), kinds)


def hard_operands(rng, count):
    """Returns a, b and c. A share of the triples nearly cancel, in a - b or in a × b + c."""
    a, b, c = (hard_words(rng, count) for _ in range(3))
    nudge = rng.integers(-2, 3, count).astype(np.uint32)
    b = np.where(rng.random(count) < 0.2, (a ^ b & 2**31) + nudge, b)
    with np.errstate(all="ignore"):
        product = (a.view(np.float32) * b.view(np.float32)).view(np.uint32)
    return a, b, np.where(rng.random(count) < 0.3, (product ^ c & 2**31) + nudge, c)
