"""Requests to embed, score or classify, which return numbers and generate no tokens."""
