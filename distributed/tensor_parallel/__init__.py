"""A model split across processes, one for each rank, on this machine or on several.

The engine's own process holds no weights and joins no collective. So it is never stuck in one, and
can always tell which rank failed and end the rest.
"""
