"""Packs reasoning into a reasoning item's `encrypted_content`, and reads such items back.

Some clients keep nothing else of the item. The text is only encoded: the same item also shows it.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

_PREFIX = "ferrule.v1."


def pack_reasoning(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def reasoning_of(item: Mapping[str, Any]) -> str:
    """Returns the fullest text that a reasoning item has, or raises `ValueError`.

    Another server's `encrypted_content` cannot be read, so its summary stands in.
    """
    if text := "\n".join(_texts(item, "content")):
        return text
    packed = item.get("encrypted_content")
    if isinstance(packed, str) and packed.startswith(_PREFIX):
        try:
            return b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
        except ValueError:
            raise ValueError("its encrypted_content is damaged") from None
    return "\n\n".join(_texts(item, "summary"))


def _texts(item: Mapping[str, Any], key: str) -> list[str]:
    parts, texts = item.get(key) or [], []
    for part in parts if isinstance(parts, list) else [parts]:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError(f"its {key} must be a list of parts that have text")
    return texts
