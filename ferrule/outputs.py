"""The outputs that `LLM` returns and `AsyncLLM` streams, with vLLM's names."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from ferrule.core.errors import FerruleError
from ferrule.frontend.delta import Delta, ToolCall
from ferrule.frontend.logprobs import Logprob, by_token_id
from ferrule.frontend.pooling.request import PoolingRequest, PoolingResult
from ferrule.frontend.request_state import RequestState

_O = TypeVar("_O")


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` samples or, in a stream, the new part of one."""

    index: int
    text: str
    token_ids: list[int]
    """The generated tokens, including those of the stop, which `text` leaves out."""
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """The logprobs at each position, by token id: the sampled token, then the likeliest others."""
    finish_reason: str | None
    """Why the sample ended: stop, length, tool_calls or error. None until it ends."""
    stop_reason: str | int | None
    """The stop string or stop token id that ended it; None for the model's own end token."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """The output of `generate` or `chat` for one prompt: the prompt and its samples."""

    request_id: str
    prompt: str | None
    """The prompt's text, or None if it came as token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """The logprobs of each prompt token. The first is None, since nothing predicts it."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    error: FerruleError | None = None
    """The error that ended a sample whose `finish_reason` is "error"."""
    metrics: None = None
    """A placeholder, like `lora_request`, for vLLM programs that test it for None."""
    lora_request: None = None


@dataclass(slots=True)
class EmbeddingOutput:
    """The embedding of one input."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    """The class probabilities of one input."""

    probs: list[float]
    label: str | None
    """The likeliest label's name in the checkpoint's `id2label`."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    """The score of one pair of query and document."""

    score: float


@dataclass(slots=True)
class _NoOutput:
    """Stands for the `outputs` of an input that has none. Reading it raises."""

    error: FerruleError

    def _raise(self) -> None:
        raise self.error

    embedding = hidden_size = probs = label = num_classes = score = property(_raise)


@dataclass(slots=True)
class _PoolingRequestOutput(Generic[_O]):
    request_id: str
    outputs: _O
    prompt_token_ids: list[int]
    """The token ids that the model read, with special tokens and after truncation."""
    truncated: bool
    """Whether the input was cut to fit."""
    num_cached_tokens: int
    finished: bool = True
    error: FerruleError | None = None
    """The error that failed this input. Reading a field of its `outputs` raises it."""


class EmbeddingRequestOutput(_PoolingRequestOutput[EmbeddingOutput]):
    """The output of `embed` for one input."""


class ClassificationRequestOutput(_PoolingRequestOutput[ClassificationOutput]):
    """The output of `classify` for one input."""


class ScoringRequestOutput(_PoolingRequestOutput[ScoringOutput]):
    """The output of `score` for one pair."""


PoolingOutputT = TypeVar(
    "PoolingOutputT", EmbeddingRequestOutput, ClassificationRequestOutput, ScoringRequestOutput
)


def make_pooling_outputs(
    kind: type[PoolingOutputT], request: PoolingRequest, request_ids: Iterator[int]
) -> list[PoolingOutputT]:
    """Makes an output for each input or pair of a request, whether it has finished or not."""

    def make(request_id: str, result: PoolingResult | FerruleError | None) -> PoolingOutputT:
        value: Any
        if not isinstance(result, PoolingResult):
            value = _NoOutput(result or FerruleError("the call ended before this input was run"))
            return kind(request_id, value, [], False, 0, finished=result is not None, error=result)
        values, token_ids, is_truncated, num_cached_tokens, label = result
        if issubclass(kind, ScoringRequestOutput):
            value = ScoringOutput(values.item())
        elif issubclass(kind, ClassificationRequestOutput):
            value = ClassificationOutput(values.tolist(), label)
        else:
            value = EmbeddingOutput(values.tolist())
        return kind(request_id, value, token_ids, is_truncated, num_cached_tokens)

    return [make(str(next(request_ids)), result) for result in request.partial_results()]


def make_request_output(
    request_id: str,
    request_state: RequestState,
    choices: list[Delta],
    *,
    detokenize: bool,
    error: FerruleError | None = None,
) -> RequestOutput:
    """Makes the output of a one-prompt request from deltas of its choices."""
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
        outputs=[_completion_output(request_state, choice, detokenize) for choice in choices],
        num_cached_tokens=request_state.num_cached_tokens,
        finished=all(choice.finish_reason is not None for choice in choices),
        error=error,
    )


def merge_outputs(earlier: RequestOutput, later: RequestOutput) -> RequestOutput:
    """Merges two outputs of a stream into a new one, since the reader may have kept them."""
    samples = {sample.index: sample for sample in earlier.outputs}
    for new in later.outputs:
        samples[new.index] = (
            _merge_samples(samples[new.index], new) if new.index in samples else new
        )
    return replace(
        later,
        outputs=[samples[index] for index in sorted(samples)],
        prompt_logprobs=earlier.prompt_logprobs or later.prompt_logprobs,
    )


def _merge_samples(sample: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    calls = Delta(sample.index, events=list(sample.tool_calls))
    for piece in new.tool_calls:
        calls.add(piece)
    merged = replace(
        new,
        text=sample.text + new.text,
        reasoning=sample.reasoning + new.reasoning,
        token_ids=sample.token_ids + new.token_ids,
        tool_calls=calls.tool_calls,
    )
    if sample.logprobs is not None:
        merged.logprobs = sample.logprobs + (new.logprobs or [])
        merged.cumulative_logprob = (sample.cumulative_logprob or 0.0) + (
            new.cumulative_logprob or 0.0
        )
    return merged


def _completion_output(
    request_state: RequestState, choice: Delta, detokenize: bool
) -> CompletionOutput:
    cumulative, logprobs = None, None
    if request_state.params.logprobs is not None:
        cumulative = sum((entry.logprob for entry in choice.logprobs), 0.0)
        logprobs = [by_token_id(entry, request_state.tokenizer) for entry in choice.logprobs]
    return CompletionOutput(
        index=choice.index,
        text=choice.text if detokenize else "",
        token_ids=choice.token_ids,
        cumulative_logprob=cumulative,
        logprobs=logprobs,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        reasoning=choice.reasoning,
        tool_calls=choice.tool_calls,
    )
