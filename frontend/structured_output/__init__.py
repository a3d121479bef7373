"""Constrained output through llguidance.

The front describes a grammar, a process that can be lost translates it, and the engine follows it.
"""
