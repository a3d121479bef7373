"""Pytrees: the nested tuples and dicts of arrays that captured functions take and return."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Tree: TypeAlias = Any
"""An array, None, or a tuple, named tuple or dict of trees."""

_CONTAINERS = tuple, dict


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Returns a tree of the same structure with `function` applied to each array."""
    if isinstance(tree, tuple):
        # Each step walks several trees, so a leaf costs no call but that of `function`.
        children = []
        for child in tree:
            if isinstance(child, _CONTAINERS):
                child = map_leaves(function, child)
            elif child is not None:
                child = function(child)
            children.append(child)
        return tuple.__new__(type(tree), children) if hasattr(tree, "_fields") else tuple(children)
    if isinstance(tree, dict):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    return None if tree is None else function(tree)


def leaves(tree: Tree) -> list[Any]:
    """Returns the arrays of a tree, in the order that `map_leaves` visits them."""
    found: list[Any] = []
    _collect((tree,), found)
    return found


def _collect(children: Iterable[Tree], found: list[Any]) -> None:
    for child in children:
        if isinstance(child, _CONTAINERS):
            _collect(child.values() if isinstance(child, dict) else child, found)
        elif child is not None:
            found.append(child)
