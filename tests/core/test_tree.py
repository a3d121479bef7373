"""Tests walking and mapping pytrees."""

from typing import NamedTuple

from ferrule.core.tree import leaves, map_leaves


class Pair(NamedTuple):
    keys: object
    values: object


TREE = {"z": (1, None, Pair(2, {"inner": 3})), "a": (), "b": 0}


def test_mapping_keeps_the_nesting_and_its_types():
    mapped = map_leaves(str, TREE)
    assert mapped == {"z": ("1", None, ("2", {"inner": "3"})), "a": (), "b": "0"}
    assert type(mapped["z"][2]) is Pair


def test_leaves_come_in_the_order_that_mapping_visits_them():
    visited = []
    map_leaves(visited.append, TREE)
    assert leaves(TREE) == visited == [1, 2, 3, 0]


def test_anything_else_is_one_leaf_and_none_is_no_leaf():
    assert leaves([1, 2]) == [[1, 2]]
    assert map_leaves(len, [1, 2]) == 2
    assert leaves(None) == []
    assert map_leaves(str, None) is None
