"""The encoding of every message between Ferrule's processes: typed MessagePack, never pickle."""

import signal
from collections.abc import Callable
from typing import Any

import msgspec


class Message(msgspec.Struct, tag=True, array_like=True):
    """Base of all messages. Each is tagged with the name of its class."""


class Exited(Message):
    """A child process has exited. Its parent receives this among the child's own messages."""

    child_id: int
    status: int
    """The exit status, or the negated number of the signal that killed it."""

    def describe(self) -> str:
        """Returns the end of a sentence that starts with "the process"."""
        if self.status >= 0:
            return f"exited with status {self.status}"
        hint = ", as happens when memory runs out" if self.status == -signal.SIGKILL else ""
        return f"was killed by signal {-self.status}{hint}"


# The hooks carry pydantic models, which msgspec does not know.
encode = msgspec.msgpack.Encoder(
    enc_hook=lambda model: model.model_dump(exclude_defaults=True)
).encode


def decoder(message_type: Any) -> Callable[[bytes], Any]:
    """Returns a function that decodes and validates one message type, or a union of them."""
    return msgspec.msgpack.Decoder(
        message_type, dec_hook=lambda model, fields: model(**fields)
    ).decode


def encodable(text: object) -> str:
    """Returns `str(text)` with lone surrogates replaced, since MessagePack cannot hold them."""
    return str(text).encode(errors="replace").decode()
