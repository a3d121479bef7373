"""A request's grammar as plain data, which the frontend writes and the engine compiles."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Grammar:
    """The grammar that a request's output must follow, before it is compiled."""

    source: str
    """A JSON array of the top Lark grammar and the list of its `Part`s."""
    field: str
    """The request field that an error names if the grammar cannot be compiled or followed."""
