"""Embedding and scoring requests, which return numbers and generate no tokens."""
