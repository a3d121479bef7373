"""The signature of a thinking block, which carries the reasoning if the block does not show it.

Ferrule stores nothing, and the next prompt needs the reasoning. It is encoded, not encrypted.
"""

from base64 import b64decode, b64encode

_PREFIX = "ferrule.1."


def sign(omitted_reasoning: str) -> str:
    """Returns a signature. It is never empty, since some clients would then drop the block."""
    return _PREFIX + b64encode(omitted_reasoning.encode()).decode()


def omitted_reasoning(signature: object) -> str:
    """Returns the reasoning in a signature, or nothing if it is damaged or another server's."""
    if not (isinstance(signature, str) and signature.startswith(_PREFIX)):
        return ""
    try:
        return b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
