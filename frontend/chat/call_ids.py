"""Gives each tool call an id of the form that the model's chat template needs."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any

from ferrule.core.tool_format import ToolCallFormat, words_of

SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


class CallIds:
    """Makes the ids of one response's calls, each unlike all others in the conversation."""

    def __init__(self, tool_format: ToolCallFormat | None, earlier: Collection[str]) -> None:
        self._kind = tool_format.ids if tool_format else "any"
        self._earlier = earlier
        self._used: set[str] = set()
        self._numbers = count(len(earlier))

    def new(self, name: str, written: str = "") -> str:
        """Returns a call's id. A short one that the model has `written` is kept if it is new."""
        call_id = written if self._kind == "short" and SHORT_ID.fullmatch(written) else None
        while call_id is None or call_id in self._used or call_id in self._earlier:
            if self._kind == "numbered":
                call_id = f"functions.{name}:{next(self._numbers)}"
            else:
                digits = secrets.token_hex(12)
                call_id = digits[:9] if self._kind == "short" else f"call_{digits}"
        self._used.add(call_id)
        return call_id


def earlier_call_ids(
    tool_format: ToolCallFormat, messages: Sequence[Mapping[str, Any]], prompt: str
) -> frozenset[str]:
    """Returns the ids that a new call could repeat."""
    if tool_format.ids == "numbered":
        return frozenset(str(c.get("id")) for m in messages for c in m.get("tool_calls") or ())
    # The model may copy one from the prompt, where the template's own form of each id stands.
    calls = map(words_of, tool_format.calls)
    markers = {words[words.index("{id}") - 1] for words in calls if "{id}" in words}
    patterns = (rf"{re.escape(marker)}\s*({SHORT_ID.pattern})" for marker in markers)
    return frozenset(call_id for pattern in patterns for call_id in re.findall(pattern, prompt))
