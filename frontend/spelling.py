"""Finds the known name that a misspelt field or role was meant to be."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache


def intended_name(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `name` seems to be a misspelling of, or None.

    Case, hyphens and underscores are ignored. Beyond those, a name of four letters or more may be
    one edit away, and a name of ten or more may be two.
    """
    given = _normalize(name)
    alphabet = set(given)
    # A body may hold thousands of unknown names, so most candidates are ruled out cheaply.
    candidates = [
        (each, letters)
        for each, letters, used in _normalized_names(tuple(known))
        if abs(len(letters) - len(given)) <= 2 and len(used ^ alphabet) <= 4
    ]
    for edits, min_length in ((0, 0), (1, 4), (2, 10)):
        for each, letters in candidates:
            if len(letters) >= min_length and _is_within_edits(given, letters, edits):
                return each
    return None


def refuse_misspelt(fields: Mapping[str, object], known: Collection[str]) -> None:
    """Raises `ValueError` if a key with a value looks like a misspelling of an absent known key."""
    for key, value in fields.items():
        meant = None if key in known or not value else intended_name(str(key), known)
        if meant is not None and meant not in fields:
            raise ValueError(f"{key!r:.80} is not known; did you mean {meant}?")


@lru_cache(maxsize=32)
def _normalized_names(known: tuple[str, ...]) -> list[tuple[str, str, frozenset[str]]]:
    return [(name, _normalize(name), frozenset(_normalize(name))) for name in known]


def _normalize(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").strip()


def _is_within_edits(a: str, b: str, edits: int) -> bool:
    """Whether at most `edits` insertions, deletions, changes or swaps turn `a` into `b`."""
    if edits == 0 or a == b:
        return a == b
    if abs(len(a) - len(b)) > edits:
        return False
    while a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    edited = ((a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1::-1] + a[2:], b))
    return any(_is_within_edits(*pair, edits - 1) for pair in edited)
