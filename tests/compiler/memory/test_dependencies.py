"""The dependency analysis, against every order that it allows."""

from itertools import permutations

import pytest

from tandem.compiler.memory.dependencies import Dependencies
from tests.support import Chooser


def test_each_kind_of_hazard():
    dependencies = Dependencies([("", "a"), ("a", "b"), ("a", "c"), ("", "a"), ("b", "b")])
    assert dependencies.hazards == [[], [(0, "a")], [(0, "a")], [(0, "a"), (1, "a"), (2, "a")], [(1, "b")]]


def test_a_backward_slice_goes_round_a_loop():
    assert Dependencies([("b", "a"), ("c", "b"), ("a", "d")]).backward_slice("a") == set("abc")


@pytest.mark.parametrize("seed", range(20))
def test_the_allowed_orders_are_those_that_keep_every_value(seed):
    choose = Chooser(seed)
    operations = [
        (choose.sample("abcde", choose([0, 1, 2])), choose.sample("abcde", choose([1, 1, 2]))) for _ in range(5)
    ]

    def outcome(order):
        """What each operation reads, and the values that each buffer takes in turn."""
        history, seen = {buffer: [None] for buffer in "abcde"}, {}
        for i in order:
            seen[i] = [history[buffer][-1] for buffer in operations[i][0]]
            for buffer in operations[i][1]:
                history[buffer].append(i)
        return history, seen

    predecessors = Dependencies(operations).predecessors
    for order in permutations(range(5)):
        allowed = all(predecessors[i] <= set(order[:position]) for position, i in enumerate(order))
        assert allowed == (outcome(order) == outcome(range(5)))
