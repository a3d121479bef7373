"""Middleware that refuses requests by API key, origin, host or the memory that they hold."""
