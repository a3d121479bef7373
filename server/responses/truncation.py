"""Drops the oldest turns of a conversation that does not fit, for `truncation: "auto"`."""

from bisect import bisect_left
from itertools import takewhile

from ferrule.core.errors import ContextLengthError
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.input_processor import InputProcessor


def drop_oldest_turns(
    chat: ChatRequest, input_processor: InputProcessor, max_tokens: int | None
) -> ChatRequest:
    """Returns the longest end of the chat that fits, and leaves room for output if it is cut.

    The opening system messages and the last user turn always stay, so it may still not fit. A cut
    falls before a user's message, where it parts no call from its result.
    """
    context, messages = input_processor.limits.max_model_len, chat.messages
    opening = list(takewhile(lambda m: m["role"] in ("system", "developer"), messages))
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def from_index(start: int) -> ChatRequest:
        return chat.model_copy(update={"messages": opening + messages[start:]})

    def leaves(room: int, shortened: ChatRequest) -> bool:
        try:
            return len(input_processor.render(shortened, context).token_ids) + room <= context
        except ContextLengthError:
            return False

    if not starts or leaves(1, chat):
        return chat
    room = min(max_tokens or context // 4, context // 2)
    first = bisect_left(starts[:-1], True, key=lambda start: leaves(room, from_index(start)))
    return from_index(starts[first])
