"""Turns users' requests into token ids for the engine, and its output back into text."""
