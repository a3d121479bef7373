"""One client request, from its settings to its last delta. It does no I/O: all fronts share it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, takewhile
from time import monotonic
from typing import Self

from ferrule.core.errors import InvalidRequestError, RequestFailedError
from ferrule.core.grammar import Grammar
from ferrule.core.request import Request, RequestLimits, RequestUpdate
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.choice_processor import ChoiceProcessor
from ferrule.frontend.delta import Delta
from ferrule.frontend.lifecycle import Event, Lifecycle
from ferrule.frontend.params import RequestOptions, for_engine
from ferrule.frontend.stops import Stops
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer


class RequestState:
    """`n` samples of each prompt. Sample `s` of prompt `p` is the choice `p * n + s`."""

    params: SamplingParams
    prompts: list[TokenizedPrompt]

    def __init__(self, tokenizer: Tokenizer, limits: RequestLimits) -> None:
        self.tokenizer = tokenizer
        self.lifecycle = Lifecycle()
        self.received_at = monotonic()
        self.grammar: Grammar | None = None
        self.structure = ResponseStructure()
        self.num_prompt_tokens = 0
        self.num_output_tokens = 0
        self._limits = limits
        self._running: dict[int, ChoiceProcessor] = {}  # by engine request id
        self._cached_by_prompt: dict[int, int] = {}

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._cached_by_prompt.values())

    def cached_tokens_of(self, prompt_index: int) -> int:
        return self._cached_by_prompt[prompt_index]

    def prompt_of(self, choice_index: int) -> TokenizedPrompt:
        return self.prompts[choice_index // self.params.n]

    @contextmanager
    def preparing(self) -> Iterator[Self]:
        """An exception fails the request. Only for before `start`, when nothing needs an abort."""
        try:
            yield self
        except Exception:
            self.fail()
            raise

    def set_params(self, params: SamplingParams, request_options: RequestOptions) -> None:
        if params.stop and self.tokenizer.source is None:
            raise InvalidRequestError("stop: the model has no tokenizer to match text with", "stop")
        self.params, self._request_options = for_engine(params), request_options
        self._stops = Stops(self.params, self.tokenizer)
        self.lifecycle.advance(Event.VALIDATE)

    def set_prompts(self, prompts: Iterable[TokenizedPrompt]) -> None:
        """Checks all that the engine would, so that a refusal comes before anything is queued."""
        self.prompts = []
        for prompt in map(self._truncated, prompts):
            self._limits.check(prompt.token_ids, self.params)
            self.prompts.append(prompt)
            self.num_prompt_tokens += len(prompt.token_ids)
        self.lifecycle.advance(Event.TOKENIZE)

    def set_structure(self, structure: ResponseStructure, grammar: Grammar | None) -> None:
        """Makes it a chat's reply."""
        # A grammar leaves the reasoning free, so a call made there would escape it.
        self.structure, self.grammar = (
            replace(structure, may_call_in_reasoning=grammar is None),
            grammar,
        )
        has_grammar = grammar is not None
        self._stops = Stops(self.params, self.tokenizer, structure.markers, has_grammar=has_grammar)

    def start(self, request_ids: Iterator[int]) -> list[Request]:
        """The engine request of each choice."""
        if not self.lifecycle.advance(Event.QUEUE):
            return []
        request_options, stops = self._request_options, self._stops
        # The engine gets only the stops that it acts on.
        token_ids = tuple(i for i in self.params.stop_token_ids if i not in stops.answer_token_ids)
        params = self.params.model_copy(update={"stop": (), "stop_token_ids": token_ids})
        requests = []
        ids = list(islice(request_ids, self.num_choices))
        for index, request_id in enumerate(ids):
            prompt = self.prompt_of(index)
            request = Request(
                request_id,
                prompt.token_ids,
                params,
                request_options.priority,
                index % params.n,
                request_options.cache_salt,
                prompt.extra_inputs,
                group_id=ids[0],
            )
            self._running[request.request_id] = ChoiceProcessor(
                self.tokenizer, prompt.token_ids, self.params, stops, self.structure, index
            )
            requests.append(request)
        return requests

    def accept(self, update: RequestUpdate) -> Delta | None:
        """None for late output. Raises a `FerruleError` if the engine or the grammar failed it."""
        running = self._running.get(update.request_id)
        if running is None:
            return None
        if update.failure is not None:
            raise RequestFailedError(update.failure)
        if update.error is not None:
            assert self.grammar is not None
            field = self.grammar.field
            raise InvalidRequestError(f"{field}: it cannot be followed ({update.error})", field)
        self.lifecycle.advance(Event.OUTPUT)
        delta = running.feed(update)
        delta.pooled = update.pooled
        self.num_output_tokens += len(delta.token_ids)
        prompt_index, sample_index = divmod(delta.index, self.params.n)
        if sample_index == 0:  # the other samples hit the cache on their own sibling
            self._cached_by_prompt[prompt_index] = update.num_cached_tokens
        return delta

    def finish(self, request_id: int) -> None:
        """The choice's last delta has been passed on. The last choice completes the request."""
        del self._running[request_id]
        if not self._running:
            self.lifecycle.advance(Event.COMPLETE)

    def abort(self) -> list[int]:
        """End it for the client's sake. Returns the engine requests that are left to abort."""
        return self._end(Event.ABORT)

    def fail(self) -> list[int]:
        """Like `abort`, when the request was refused or the engine let it down."""
        return self._end(Event.FAIL)

    def _end(self, event: Event) -> list[int]:
        self.lifecycle.advance(event)
        running, self._running = self._running, {}
        return list(running)

    def _truncated(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        """Its last tokens, after the special ones that start every text, such as BOS."""
        token_ids, most = prompt.token_ids, self._request_options.truncate_prompt_tokens
        if most == -1:
            context, wanted = self._limits.max_model_len, self.params.max_tokens
            if len(token_ids) + (wanted != 0) <= context:
                return prompt
            most = context - min(1 if wanted is None else wanted, context // 2)
        if most is None or len(token_ids) <= most:
            return prompt
        head = self._opening_of(token_ids)[:most]
        return TokenizedPrompt(
            head + token_ids[len(token_ids) - most + len(head) :], is_truncated=True
        )

    def _opening_of(self, token_ids: list[int]) -> list[int]:
        if (source := self.tokenizer.source) is None:
            return []
        added = self.tokenizer.encode("").token_ids
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(token_ids, added, strict=False))
        # A chat template writes BOS itself, even where the tokenizer adds none.
        return [i for i, _ in pairs] or [i for i in token_ids[:1] if i == source.bos_token_id]
