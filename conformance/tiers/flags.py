"""Checks that each value of an engine flag gives right results, or is refused."""

from ferrule.conformance.check import Checks

checks = Checks("flags")
