"""Finds a checkpoint's files, and reads its settings into a `ModelSpec`."""
