"""What warmup tasks are given to work with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device
from ferrule.core.contract.executor import Executor
from ferrule.core.contract.warmup import WarmupContext
from ferrule.core.engine import Engine
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams


class FixedMask:
    """A `Constraint` that costs nothing: its mask is `byte` over and over, at every step."""

    def __init__(self, vocab_size: int, byte: bytes = b"\xff") -> None:
        self._mask = byte * -(-vocab_size // 8)

    def allowed_tokens(self) -> bytes:
        return self._mask

    def advance(self, token_id: int) -> None:
        pass


@dataclass(frozen=True, slots=True)
class RunnerWarmup:
    """The runner's `WarmupContext`."""

    device: Device[Any]
    settings: Settings
    config: EngineConfig
    executor: Executor
    num_blocks: int

    def create_engine(self) -> Engine:
        """Apart from the one that serves, which starts with an untouched pool and counters."""
        config = self.config.model_copy(update={"enable_prefix_caching": False})
        return Engine(config, replace(self.settings, overlap=False), self.executor, self.num_blocks)

    def run_requests(self, prompt_lengths: Sequence[int], num_tokens: int = 2) -> None:
        engine, config = self.create_engine(), self.config
        num_tokens = 0 if config.spec.pooling else num_tokens
        params = SamplingParams(
            max_tokens=num_tokens,
            ignore_eos=True,
            top_k=50,
            top_p=0.9,
            min_p=0.01,
            repetition_penalty=1.1,
            logit_bias={0: 1},
            logprobs=1,
        )
        longest = max(1, self.settings.max_model_len - num_tokens)
        for request_id, length in enumerate(prompt_lengths):
            constraint = None if config.spec.pooling else FixedMask(config.spec.vocab_size)
            engine.add(Request(request_id, [0] * min(length, longest), params), constraint)
        while engine.has_work:
            engine.step()


def run_one_request(context: WarmupContext) -> None:
    """So that what is set up on first use is ready, and a broken device fails at start-up."""
    context.run_requests([2])
