"""Random geometries and headers for the convolutions of random programs."""

import numpy as np

from tandem.isa.encoding import HEADER_LINES, REQUANTIZATION, WINDOW, Sticky, pack_words, unpack
from tests.rtl.numbers import hard_words


def geometry(r, sticky, lanes):
    """Returns the sticky registers that only a conv reads, to go with the pitches in `sticky`."""

    def window(taps):
        skip, gap, upsampling = (
            r.choice(x) for x in ([0, 0, 0, 1, 1, 2, 4], [0, 0, 0, 1, 2], [0, 0, 0, 0, 1, 1, 2, 3])
        )
        return {"last_tap": r.choice(taps) - 1, "skip": skip, "gap": gap, "upsampling": upsampling}

    down, across = window([1, 1, 2, 3]), window([1, 1, 2, 3, 3, 4, 5, 8, 9, 11, 17])
    width = r.randint(1, 7) if r.random() < 0.97 else r.randint(-1, 0)
    rows, columns = r.randint(1, 5), r.randint(1, 10)
    sizes = [
        (n << x["upsampling"]) - r.randrange(1 << x["upsampling"]) if r.random() < 0.98 else r.randint(-2, 0)
        for n, x in ((rows, down), (columns, across))
    ]
    return {
        Sticky.WIDTH: width,
        Sticky.TO_ROW: max(width, 1) * sticky[Sticky.TO_PITCH] + lanes * r.randint(0, 1),
        Sticky.A_ROW: columns * sticky[Sticky.A_PITCH] + lanes * r.randint(0, 2),
        Sticky.IMAGE_ROWS: sizes[0],
        Sticky.IMAGE_COLUMNS: sizes[1],
        Sticky.TOP: r.choice([-2, -1, -1, 0, 0, 1]),
        Sticky.LEFT: r.randint(-1 - across["last_tap"] // 2, 1),
        Sticky.SPLIT_ROW: r.choice([0, 1, 1, 2, 3, 2**15 - 1]),
        Sticky.WINDOW_Y: pack_words(WINDOW, **down),
        Sticky.WINDOW_X: pack_words(WINDOW, **across),
        Sticky.A_ZERO: r.choice([0, -128, 255, r.getrandbits(32)]),
        Sticky.B_ZERO: r.choice([0, r.getrandbits(32)]),
    }


def extent(sticky):
    """Returns the taps of a window, and the rows and the columns that the image has in the scratchpad."""
    down, across = (unpack(WINDOW, sticky[name]) for name in (Sticky.WINDOW_Y, Sticky.WINDOW_X))
    sizes = ((sticky[Sticky.IMAGE_ROWS], down), (sticky[Sticky.IMAGE_COLUMNS], across))
    return (down.last_tap + 1) * (across.last_tap + 1), *((max(n - 1, 0) >> x.upsampling) + 1 for n, x in sizes)


def _headers(words, lines):
    return np.stack(lines, 1).astype(np.uint32).ravel()[:words]


def integer_headers(rng, words, lanes):
    """Returns headers that bring typical sums into the range of a code, so that few outputs are clamped."""
    shape = (words // (HEADER_LINES * lanes) + 1, lanes)
    ranges = {"shift": (29, 43), "low": (-256, -40), "high": (40, 256), "zero": (0, 256)}
    settings = pack_words(REQUANTIZATION, **{name: rng.integers(*x, shape) for name, x in ranges.items()})
    return _headers(words, [rng.integers(-300, 300, shape), rng.integers(2**32, size=shape), settings])


def float_headers(rng, words, lanes):
    """Returns headers whose bounds are mostly in order and often infinite, with a few hard numbers."""
    shape = (words // (HEADER_LINES * lanes) + 1, lanes)
    reals = rng.standard_normal(shape), rng.choice([-np.inf, -np.inf, -2, 0], shape), rng.choice([np.inf, 6], shape)
    hard = hard_words(rng, HEADER_LINES * shape[0] * lanes).reshape(-1, *shape)
    usual = np.array(reals, np.float32).view(np.uint32)
    return _headers(words, list(np.where(rng.random(hard.shape) < 0.05, hard, usual)))
