"""Middleware that decides whether a request is let in."""
