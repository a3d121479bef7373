"""Chooses a failure's likely cause from the size, the sign and the position of its errors.

Each module looks for one family of patterns. None of it runs unless a comparison has failed.
"""
