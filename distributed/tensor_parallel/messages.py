"""The messages between a tensor-parallel engine, its workers and its headless nodes."""

from msgspec import field

from ferrule.core.contract.collectives import Placement
from ferrule.core.contract.executor import ExecutorCounters, MemoryPlan
from ferrule.core.plan import StepOutput, StepPlan, TokenMasks
from ferrule.distributed.codec import Exited, Message

HEARTBEAT_SECONDS = 0.5
"""How often each worker sends its `Status`, and each node a `Heartbeat`."""


class Load(Message):
    """Creates a worker's executor and loads its shard.

    It names modules to import, so a headless node sends its workers its own, never node 0's.
    """

    config_json: str
    first_placement: Placement
    """The placement of the node's first worker."""
    plugin_sources: dict[str, str]


class PlanMemory(Message):
    """Calls `Executor.plan_memory`."""


class Allocate(Message):
    """Calls `Executor.allocate`."""

    num_blocks: int
    max_model_len: int


class WarmUp(Message):
    """Calls `Executor.warm_up`."""


class Submit(Message):
    """Calls `Executor.submit`, and gets no reply."""

    step: int
    plan: StepPlan


class Sample(Message):
    """Calls `Executor.sample`, and gets no reply."""

    token_masks: TokenMasks


class Collect(Message):
    """Waits for the result of a submitted step."""

    step: int


class Shutdown(Message):
    """Ends the workers and the headless nodes."""

    reason: str | None = None
    """The error that the nodes exit with, or None for a clean end."""


class Heartbeat(Message):
    """Shows that a node is alive, since one that loses power or its cable closes no connection."""

    node: int


class Reply(Message):
    """A worker's answer to a command. The command decides which fields are set."""

    rank: int
    step: int | None = None
    failed_plugins: dict[str, str] = field(default_factory=dict)
    memory: MemoryPlan | None = None
    description: dict[str, str] = field(default_factory=dict)
    takes_late_masks: bool = False
    checksum: int = 0
    """A checksum of the step's sampled tokens. Only rank 0 sends the `output` itself."""
    output: StepOutput | None = None
    counters: ExecutorCounters | None = None


class Failed(Message):
    """A worker has raised an exception, and waits to be killed."""

    rank: int
    reason: str
    error_type: str = ""
    traceback: str = ""
    in_collective: bool = False
    """Whether a collective raised it, which most often means that another rank has died."""


class Status(Message):
    """What a worker's main thread is doing."""

    rank: int
    commands_done: int
    is_idle: bool
    in_collective: bool
    location: str


class Log(Message):
    """A worker's log record, for the engine's process to show."""

    rank: int
    level: int
    text: str


class NodeLeft(Message):
    """A headless node is exiting of its own accord."""

    node: int
    reason: str


Command = Load | PlanMemory | Allocate | WarmUp | Submit | Sample | Collect | Shutdown | Heartbeat
Report = Reply | Failed | Status | Log | Exited | NodeLeft | Heartbeat
