"""The inputs of one call of `embed` or `score`, from their refusal to their outputs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.pooling.request import Pooled, Pooling, PoolingParams
from ferrule.inputs import CallOptions, Input

_T = TypeVar("_T")


class Part(NamedTuple):
    """The inputs that have one cache salt."""

    positions: Sequence[int]
    pooling: Pooling
    failures: dict[int, FerruleError]
    """By index in `pooling.prompts`."""


class PoolingBatch:
    """Run the `pooling` of each of its `parts`, and read the `outputs`."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts

    @classmethod
    def of_prompts(
        cls,
        input_processor: InputProcessor,
        inputs: Sequence[Input],
        given: object,
        call: CallOptions,
        priority: int,
    ) -> Self:
        params, adds = _params(given, call), call.add_special_tokens

        def part(positions: Sequence[int], salt: str | None) -> Part:
            prompts = [inputs[position].prompt for position in positions]
            request_options = RequestOptions(priority=priority, cache_salt=salt)
            pooling = input_processor.embedding(
                prompts, params, request_options, add_special_tokens=adds
            )
            return Part(positions, pooling, {})

        by_salt: dict[str | None, list[int]] = {}
        for position, each in enumerate(inputs):
            by_salt.setdefault(each.cache_salt or call.cache_salt, []).append(position)
        # All go through once even if salts differ, so that a refusal has the caller's index.
        whole = part(range(len(inputs)), next(iter(by_salt), None))
        return cls([whole] if len(by_salt) <= 1 else [part(p, salt) for salt, p in by_salt.items()])

    @classmethod
    def of_pairs(
        cls,
        input_processor: InputProcessor,
        sides: tuple[list[str], list[str]],
        given: object,
        call: CallOptions,
        priority: int,
    ) -> Self:
        if call.add_special_tokens is False:
            raise InvalidRequestError(
                "add_special_tokens: what is scored always gets them", "add_special_tokens"
            )
        request_options = RequestOptions(priority=priority, cache_salt=call.cache_salt)
        pooling = input_processor.scoring(*sides, _params(given, call), request_options)
        return cls([Part(range(len(sides[1])), pooling, {})])

    def outputs(
        self, request_ids: Iterator[int], make: Callable[[str, Pooled | FerruleError | None], _T]
    ) -> list[_T]:
        """In the caller's order. `make` gets None for an input that has not finished."""
        found: dict[int, Pooled | FerruleError | None] = {}
        for positions, pooling, failures in self.parts:
            queries = pooling.num_queries
            for index, result in enumerate(pooling.finished_results()):
                query_failure = failures.get(index % queries) if queries else None
                found[positions[index]] = result or failures.get(queries + index, query_failure)
        return [make(str(next(request_ids)), found[position]) for position in sorted(found)]


def _params(given: object, call: CallOptions) -> PoolingParams:
    if not isinstance(given, PoolingParams | None):
        raise InvalidRequestError("pooling_params: give one PoolingParams", "pooling_params")
    params = given or PoolingParams()
    if params.truncate_prompt_tokens is None and call.truncate_prompt_tokens is not None:
        return params.model_copy(update={"truncate_prompt_tokens": call.truncate_prompt_tokens})
    return params
