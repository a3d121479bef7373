"""The messages between the front and the engine process, as typed MessagePack.

Start-up goes `DeviceFound`, `Start`, `GrammarSetup`, `Started`. The engine may send `Failed` at
any point.
"""

from dataclasses import replace
from typing import Any, Literal

import msgspec
from pydantic import BaseModel

from ferrule.core.config import EngineConfig
from ferrule.core.engine import EngineStats
from ferrule.core.grammar import Grammar
from ferrule.core.request import Request, RequestLimits, RequestUpdate
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.structured_output.matcher import Vocabulary

Action = Literal["stats", "reset_prefix_cache"]


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    config: EngineConfig
    replica: int


class GrammarSetup(_Message):
    vocabulary: Vocabulary | None
    cpu_seconds: float


class Submit(_Message):
    """The sequences of one client request. They share their `params`."""

    requests: list[Request]
    grammar: Grammar | None


class _PackedSubmit(_Message):
    """`Submit` as it travels: the settings that its requests share are sent and checked once."""

    params: SamplingParams | None
    requests: list[Request]
    grammar: Grammar | None


class Abort(_Message):
    request_ids: list[int]


class Call(_Message):
    """Gets exactly one `Answer`."""

    call_id: int
    action: Action


class Shutdown(_Message):
    pass


class DeviceFound(_Message):
    pass


class Started(_Message):
    limits: RequestLimits
    stats: EngineStats
    cache_tokens: int
    """The most that the prefix cache can hold."""


class Progress(_Message):
    updates: list[RequestUpdate]
    stats: EngineStats


class Refused(_Message):
    request_id: int
    reason: str
    field: str | None
    """None if the request is not at fault."""


class Answer(_Message):
    call_id: int
    stats: EngineStats


class Failed(_Message):
    reason: str


Command = Start | GrammarSetup | Submit | Abort | Call | Shutdown
Report = DeviceFound | Started | Progress | Refused | Answer | Failed


def _to_fields(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(exclude_defaults=True)


def _from_fields(kind: type[BaseModel], fields: dict[str, Any]) -> BaseModel:
    return kind(**fields)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_to_fields)
_COMMANDS: msgspec.msgpack.Decoder[Command | _PackedSubmit] = msgspec.msgpack.Decoder(
    Command | _PackedSubmit, dec_hook=_from_fields
)
_REPORTS: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)


def encode(message: Command | Report) -> bytes:
    if not isinstance(message, Submit):
        return _ENCODER.encode(message)
    bare = [replace(request, params=None) for request in message.requests]
    return _ENCODER.encode(_PackedSubmit(message.requests[0].params, bare, message.grammar))


def decode_command(data: bytes) -> Command:
    command = _COMMANDS.decode(data)
    if not isinstance(command, _PackedSubmit):
        return command
    return Submit([replace(r, params=command.params) for r in command.requests], command.grammar)


def decode_report(data: bytes) -> Report:
    return _REPORTS.decode(data)


def commands_address(folder: str) -> str:
    return f"ipc://{folder}/commands"


def reports_address(folder: str) -> str:
    return f"ipc://{folder}/reports"
