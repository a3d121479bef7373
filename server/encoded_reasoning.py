"""Encodes reasoning for the opaque fields that clients send back, such as a block's `signature`.

Ferrule stores nothing, and the next prompt needs the reasoning. It is encoded, not encrypted.
"""

from base64 import b64decode, b64encode

_PREFIX = "ferrule.v1."


def encode_reasoning(text: str) -> str:
    """Returns a field's value. It is never empty, or some clients would drop its block."""
    return _PREFIX + b64encode(text.encode()).decode()


def decode_reasoning(encoded: object) -> str:
    """Returns the reasoning, or nothing for another server's field. Raises `ValueError`."""
    if not (isinstance(encoded, str) and encoded.startswith(_PREFIX)):
        return ""
    try:
        return b64decode(encoded.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("its encoded reasoning is damaged") from None
