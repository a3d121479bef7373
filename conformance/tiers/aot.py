"""Checks for backends that compile every step ahead of time."""

from ferrule.conformance.check import Checks

checks = Checks("graphs")
