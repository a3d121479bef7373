"""Checks of the ops that rewrite rows of the sampler's state."""

from ferrule.conformance.check import Checks

checks = Checks("ops")
