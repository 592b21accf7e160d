import warnings

import pytest

from tandem.support.variants import WARN_AT, RecompileWarning, Variants


def test_the_least_recently_used_variant_is_dropped():
    variants = Variants("f", limit=3)
    for n in range(3):
        variants.add(f"for {n}", str, key=n)
    assert variants.find(bool, key=0) == "for 0"
    variants.add("for 3", str, key=3)
    assert [variants.find(bool, key=n) for n in range(4)] == ["for 0", None, "for 2", "for 3"]
    assert (len(variants), variants.compiles) == (3, 4)


def test_guards_choose_among_the_variants_of_one_key():
    variants = Variants("f")
    for size in (4, 16):
        variants.add(size, str)
    assert [variants.find(lambda size, n=n: n <= size < 4 * n) for n in (3, 9, 20)] == [4, 16, None]


def test_repeated_recompilation_warns_once_with_its_cause():
    variants = Variants("step")
    with pytest.warns(RecompileWarning) as said:
        warnings.simplefilter("always")
        for n in range(3 * WARN_AT):
            variants.add(n, lambda previous, n=n: f"{previous} became {n}")
    (warning,) = said
    assert f"step has been compiled {WARN_AT} times, last because {WARN_AT - 2} became" in str(warning.message)
