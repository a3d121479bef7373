"""The state of one completion or chat request, from its prompts to its last delta."""

from collections.abc import Iterator
from itertools import islice
from time import monotonic

from ferrule.core.errors import InvalidRequestError
from ferrule.core.grammar import Grammar
from ferrule.core.request import Request, RequestUpdate
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.choice_processor import ChoiceProcessor
from ferrule.frontend.delta import Delta
from ferrule.frontend.options import QueueOptions
from ferrule.frontend.params import RequestOptions, for_engine
from ferrule.frontend.stops import Stops
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer


class RequestState:
    """A request for `n` samples of each prompt, with its usage so far. It does no I/O.

    Sample `s` of prompt `p` is the choice `p * n + s`, and is one sequence in the engine.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: list[TokenizedPrompt],
        params: SamplingParams,
        request_options: RequestOptions,
        structure: ResponseStructure | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.num_prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self.params = for_engine(params)
        self.structure = structure or ResponseStructure()
        self.grammar = grammar
        self.received_at = monotonic()
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self._request_options = request_options
        self._stops = Stops(
            self.params, tokenizer, self.structure.markers, has_grammar=grammar is not None
        )
        self._choices: dict[int, ChoiceProcessor] = {}  # by engine request id
        self._cached_by_prompt: dict[int, int] = {}

    @property
    def num_sequences(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._cached_by_prompt.values())

    def prompt_of(self, index: int) -> TokenizedPrompt:
        """Returns the prompt of a choice."""
        return self.prompts[index // self.params.n]

    def check_size(self, options: QueueOptions) -> None:
        """Raises `InvalidRequestError` if the request is too large to be queued at all."""
        params, num_sequences = self.params, self.num_sequences
        if num_sequences > (limit := options.max_num_queued_reqs):
            raise InvalidRequestError(
                f"n: the prompts times n exceed {limit} (--max-num-queued-reqs)", "n"
            )
        # Each sequence has its own copy of these, which is sent, checked and kept.
        num_listed = len(params.logit_bias or ()) + len(params.stop_token_ids)
        num_tokens = self.num_prompt_tokens * params.n + num_listed * num_sequences
        if num_sequences > 1 and num_tokens > (limit := options.max_request_tokens):
            field = "n" if params.n > 1 else "prompt"
            raise InvalidRequestError(
                f"{field}: the request's {num_sequences} sequences hold {num_tokens} token "
                f"ids, and the most is {limit} (--max-request-tokens); send fewer at once",
                field,
            )

    def start(self, request_ids: Iterator[int]) -> list[Request]:
        """Makes an engine request and a choice processor for each choice."""
        request_options, stops = self._request_options, self._stops
        # The engine gets only the stops that it acts on.
        token_ids = tuple(i for i in self.params.stop_token_ids if i not in stops.answer_token_ids)
        params = self.params.model_copy(update={"stop": (), "stop_token_ids": token_ids})
        requests = []
        ids = list(islice(request_ids, self.num_sequences))
        for index, request_id in enumerate(ids):
            prompt = self.prompt_of(index)
            self._choices[request_id] = ChoiceProcessor(
                self.tokenizer, prompt.token_ids, self.params, stops, self.structure, index
            )
            requests.append(
                Request(
                    request_id,
                    prompt.token_ids,
                    params,
                    priority=request_options.priority,
                    sample_index=index % params.n,
                    cache_salt=request_options.cache_salt,
                    extra_inputs=prompt.extra_inputs,
                    group_id=ids[0],
                    may_call_tools=self.structure.tool_format is not None,
                    thinking_budget=prompt.thinking_budget,
                )
            )
        return requests

    def accept(self, update: RequestUpdate) -> Delta:
        """Turns an update into a delta, or raises `InvalidRequestError` if the grammar failed."""
        if update.grammar_error is not None:
            assert self.grammar is not None
            field = self.grammar.field
            raise InvalidRequestError(
                f"{field}: it cannot be followed ({update.grammar_error})", field
            )
        delta = self._choices[update.request_id].feed(update)
        if delta.finish_reason is not None:
            del self._choices[update.request_id]
        self.num_output_tokens += len(delta.token_ids)
        self.num_reasoning_tokens += delta.num_reasoning_tokens
        prompt_index, sample_index = divmod(delta.index, self.params.n)
        if sample_index == 0:  # the other samples hit the cache on their own sibling
            self._cached_by_prompt[prompt_index] = update.num_cached_tokens
        return delta

    def error_output(self, request_id: int) -> Delta:
        """Makes the last delta of a choice that has failed."""
        return Delta(self._choices.pop(request_id).index, finish_reason="error")
