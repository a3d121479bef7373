"""The self-check: compares each op with the portable one, and graphs with eager steps.

A trial runs one op on seeded inputs. Its verdict is cached, so it runs only at a first start.
"""
