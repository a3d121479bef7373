"""Test harnesses that drive one op, one attention layer or a whole engine of a backend."""
