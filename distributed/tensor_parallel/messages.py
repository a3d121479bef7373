"""What the engine and its ranks say to each other, as typed MessagePack. Nothing is pickled."""

from typing import Any

import msgspec
from pydantic import BaseModel

from ferrule.core.contract.collectives import Placement
from ferrule.core.contract.executor import ExecutorCounters, MemoryPlan
from ferrule.core.plan import StepOutput, StepPlan, TokenMasks


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Assignment(_Message):
    """A rank's first message. It comes from the process that started it, never over the network."""

    config_json: str
    placement: Placement
    plugins: dict[str, str]
    """By name: where to import each from."""


class Load(_Message):
    pass


class PlanMemory(_Message):
    pass


class Allocate(_Message):
    num_blocks: int
    max_model_len: int


class WarmUp(_Message):
    pass


class Submit(_Message):
    """Gets no `Done`."""

    step: int
    plan: StepPlan


class Sample(_Message):
    """Gets no `Done`."""

    token_masks: TokenMasks


class Collect(_Message):
    step: int


class Done(_Message):
    """A rank has obeyed a command. What else is set depends on which."""

    rank: int
    step: int | None = None
    failed_plugins: dict[str, str] = {}
    memory: MemoryPlan | None = None
    description: dict[str, str] = {}
    takes_late_masks: bool = False
    checksum: int = 0
    """Of the step's sampled tokens. Only rank 0 sends the `output` itself."""
    output: StepOutput | None = None
    counters: ExecutorCounters | None = None


class Failed(_Message):
    rank: int
    reason: str
    error_type: str = ""
    traceback: str = ""
    in_collective: bool = False
    """Then the cause is most likely another rank's death."""


class Status(_Message):
    """What a rank's main thread is doing, as a thread beside it sees."""

    rank: int
    commands_done: int
    is_idle: bool
    in_collective: bool
    where: str


class Logged(_Message):
    rank: int
    level: int
    text: str


Command = Load | PlanMemory | Allocate | WarmUp | Submit | Sample | Collect
Report = Done | Failed | Status | Logged


def _to_fields(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(exclude_defaults=True)


def _from_fields(kind: type[BaseModel], fields: dict[str, Any]) -> BaseModel:
    return kind(**fields)


def encode(message: Assignment | Command | Report) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_to_fields)


decode_assignment = msgspec.msgpack.Decoder(Assignment).decode
_COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(
    Command, dec_hook=_from_fields
)
_REPORTS: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)
decode_command, decode_report = _COMMANDS.decode, _REPORTS.decode
