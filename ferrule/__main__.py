"""Runs the `ferrule` command as `python -m ferrule`."""

from ferrule.cli import main

main()
