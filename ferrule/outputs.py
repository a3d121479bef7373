"""What `LLM` returns and `AsyncLLM` streams, with vLLM's names."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from ferrule.core.errors import FerruleError
from ferrule.frontend.delta import Delta, ToolCall
from ferrule.frontend.logprobs import Logprob, by_token_id
from ferrule.frontend.pooling.request import Pooled
from ferrule.frontend.request_state import RequestState

_O = TypeVar("_O")


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` samples or, in a stream, what is new in it."""

    index: int
    text: str
    token_ids: list[int]
    """With the stop token, or the tokens of the stop string, which `text` leaves out."""
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token, by token id: the token itself, then the likeliest others."""
    finish_reason: str | None
    """One of stop, length, tool_calls and error; None while it has not finished."""
    stop_reason: str | int | None
    """The stop string or stop token id that ended it; None for the model's own end token."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """One prompt and its samples."""

    request_id: str
    prompt: str | None
    """None if the prompt came as token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """The first entry is None: nothing predicts the first token."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    error: FerruleError | None = None
    """Why a sample's `finish_reason` is "error"."""
    metrics: None = None
    """As in vLLM when it keeps no statistics. Programs test this and the next for None."""
    lora_request: None = None


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class _NoOutput:
    """Stands for the embedding or the score of an input that has none. Reading it raises."""

    error: FerruleError

    def _raise(self) -> None:
        raise self.error

    embedding = hidden_size = score = property(_raise)


@dataclass(slots=True)
class _PoolingRequestOutput(Generic[_O]):
    request_id: str
    outputs: _O
    prompt_token_ids: list[int]
    """As the model read them."""
    truncated: bool
    """Whether the input was cut to fit."""
    num_cached_tokens: int
    finished: bool = True
    error: FerruleError | None = None
    """Why it failed. Its embedding or score raises this."""


class EmbeddingRequestOutput(_PoolingRequestOutput[EmbeddingOutput]):
    """One input and its embedding."""


class ScoringRequestOutput(_PoolingRequestOutput[ScoringOutput]):
    """One pair and its score."""


def embedding_output(
    request_id: str, result: Pooled | FerruleError | None
) -> EmbeddingRequestOutput:
    if not isinstance(result, Pooled):
        return EmbeddingRequestOutput(request_id, **_without_result(result))
    output = EmbeddingOutput(result.values.tolist())
    return EmbeddingRequestOutput(
        request_id, output, result.token_ids, result.is_truncated, result.num_cached_tokens
    )


def scoring_output(request_id: str, result: Pooled | FerruleError | None) -> ScoringRequestOutput:
    if not isinstance(result, Pooled):
        return ScoringRequestOutput(request_id, **_without_result(result))
    output = ScoringOutput(result.values.item())
    return ScoringRequestOutput(
        request_id, output, result.token_ids, result.is_truncated, result.num_cached_tokens
    )


def _without_result(error: FerruleError | None) -> dict[str, Any]:
    return {
        "outputs": _NoOutput(error or FerruleError("the call ended before this input was run")),
        "prompt_token_ids": [],
        "truncated": False,
        "num_cached_tokens": 0,
        "finished": error is not None,
        "error": error,
    }


def request_output(
    request_id: str,
    request_state: RequestState,
    choices: list[Delta],
    *,
    has_text: bool,
    error: FerruleError | None = None,
) -> RequestOutput:
    (prompt,) = request_state.prompts
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    if (entries := choices[0].prompt_logprobs) is not None:
        prompt_logprobs = [
            None,
            *(by_token_id(entry, request_state.tokenizer) for entry in entries),
        ]
    return RequestOutput(
        request_id=request_id,
        prompt=prompt.text,
        prompt_token_ids=prompt.token_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=[_completion_output(request_state, choice, has_text) for choice in choices],
        num_cached_tokens=request_state.num_cached_tokens,
        finished=all(choice.finish_reason is not None for choice in choices),
        error=error,
    )


def joined(earlier: RequestOutput, later: RequestOutput) -> RequestOutput:
    """Two outputs of a stream as one. Neither is changed: the reader may have kept them."""
    samples = {sample.index: sample for sample in earlier.outputs}
    for new in later.outputs:
        samples[new.index] = _continued(samples[new.index], new) if new.index in samples else new
    return replace(
        later,
        outputs=[samples[index] for index in sorted(samples)],
        prompt_logprobs=earlier.prompt_logprobs or later.prompt_logprobs,
    )


def _continued(sample: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    calls = Delta(sample.index, tool_calls=list(sample.tool_calls))
    for piece in new.tool_calls:
        calls.add_to_call(piece)
    whole = replace(
        new,
        text=sample.text + new.text,
        reasoning=sample.reasoning + new.reasoning,
        token_ids=sample.token_ids + new.token_ids,
        tool_calls=calls.tool_calls,
    )
    if sample.logprobs is not None:
        whole.logprobs = sample.logprobs + (new.logprobs or [])
        whole.cumulative_logprob = (sample.cumulative_logprob or 0.0) + (
            new.cumulative_logprob or 0.0
        )
    return whole


def _completion_output(
    request_state: RequestState, choice: Delta, has_text: bool
) -> CompletionOutput:
    cumulative, logprobs = None, None
    if request_state.params.logprobs is not None:
        cumulative = sum((entry.logprob for entry in choice.logprobs), 0.0)
        logprobs = [by_token_id(entry, request_state.tokenizer) for entry in choice.logprobs]
    return CompletionOutput(
        index=choice.index,
        text=choice.text if has_text else "",
        token_ids=choice.token_ids,
        cumulative_logprob=cumulative,
        logprobs=logprobs,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        reasoning=choice.reasoning,
        tool_calls=choice.tool_calls,
    )
