import json
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import PurePath

import pytest

from tandem.support.records import from_json


class Colour(Enum):
    RED = "r"


@dataclass(frozen=True)
class Leaf:
    name: str
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Tree:
    leaves: tuple[Leaf, ...]
    notes: tuple[tuple[int, str], ...]


def test_nested_records_survive_json():
    tree = Tree((Leaf("a", (2, 3)), Leaf("b")), ((1, "one"),))
    assert from_json(Tree, json.loads(json.dumps(asdict(tree))), {}) == tree


def test_enumerations_go_by_name_and_other_types_by_their_reader():
    assert from_json(tuple[Colour, PurePath], ["RED", "a/b"], {PurePath: PurePath}) == (Colour.RED, PurePath("a/b"))


@pytest.mark.parametrize(
    "value",
    [
        3,
        {"leaves": []},
        {"leaves": 3, "notes": []},
        {"leaves": [], "notes": [[1]]},
        {"leaves": [], "notes": [], "x": 1},
    ],
)
def test_a_value_of_the_wrong_form_is_refused(value):
    with pytest.raises((LookupError, TypeError, ValueError)):
        from_json(Tree, value, {})
