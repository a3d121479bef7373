"""An engine in the caller's process, with the intake in front of it."""

import threading
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from ferrule.core.config import EngineOptions
from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.core.grammar import Grammar
from ferrule.core.plugins import Plugins
from ferrule.core.request import Constraint, RequestUpdate
from ferrule.distributed.launch import check_single_engine, launch_engine
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.frontend.delta import Delta
from ferrule.frontend.input_processor import InputProcessor, ProcessorConfig
from ferrule.frontend.options import TextOptions
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.structured_output.compiler import GrammarCompiler
from ferrule.frontend.structured_output.matcher import Matcher
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.inputs import map_naming_refused

_Compiled = dict[tuple[Grammar, int], Matcher | InvalidRequestError]
"""By grammar and number of samples."""


class Progress(NamedTuple):
    """What is new in one choice of one generation."""

    position: int
    """Of the generation."""
    delta: Delta
    error: FerruleError | None = None
    """Why the choice has ended, if its `finish_reason` is "error"."""


class LocalEngine:
    """Calls from several threads take turns."""

    def __init__(
        self, options: EngineOptions, text_options: TextOptions, plugins: Plugins | None = None
    ) -> None:
        check_single_engine(options)
        plugins = plugins or Plugins.discover()
        plugins.choose_backend(options.device)  # a mistyped device should cost no download
        config = resolve_config(options, plugins, text_options)
        self._text = ProcessorConfig.load(config, text_options)
        self.engine = launch_engine(config, plugins)
        self.input_processor = InputProcessor(self._text, self.engine.request_limits)
        self._text_options = text_options
        self._compiler: GrammarCompiler | None = None
        self._request_ids = count()
        self._turn = threading.RLock()
        self._is_closed = False

    def input_processor_with_template(self, chat_template: str) -> InputProcessor:
        if "{{" not in chat_template and "{%" not in chat_template:
            raise InvalidRequestError(
                "chat_template: give a Jinja template's text", "chat_template"
            )
        tokenizer = Tokenizer(self._text.tokenizer.source, chat_template)
        parser_config = ParserConfig.of(tokenizer, self._text_options)
        return InputProcessor(
            replace(self._text, tokenizer=tokenizer, parser_config=parser_config),
            self.input_processor.limits,
        )

    def run(
        self, request_states: Sequence[RequestState], field: str = "prompts"
    ) -> Generator[Progress, None, None]:
        """A refusal comes before the first step, and a later failure ends only its own choice.

        Closing the generator aborts the rest. `field` is what a refusal calls the generations.
        """
        with self._turn:
            if self._is_closed:
                raise FerruleError("the engine is closed")
            owners: dict[int, tuple[int, int]] = {}  # the generation's position, and the choice
            compiled: _Compiled = {}

            def add(position: int) -> None:
                request_state = request_states[position]
                requests = request_state.start(self._request_ids)
                constraints = self._constraints(request_state, compiled)
                for choice, request in enumerate(requests):
                    owners[request.request_id] = position, choice
                    self.engine.add(request, constraints[choice])

            try:
                map_naming_refused(add, range(len(request_states)), field)
                while self.engine.has_work:
                    for update in self.engine.step():
                        # Unowned if a second Ctrl-C cut an earlier call's cleanup short.
                        if (owner := owners.get(update.request_id)) is None:
                            self.engine.abort(update.request_id)
                        elif progress := self._accept(request_states[owner[0]], *owner, update):
                            yield progress
            finally:
                for request_id in owners:
                    self.engine.abort(request_id)
                for request_state in request_states:
                    request_state.abort()

    def reset_prefix_cache(self) -> None:
        with self._turn:
            self.engine.reset_prefix_cache()

    def close(self) -> None:
        with self._turn:
            if not self._is_closed:
                self._is_closed = True
                self.engine.close()
                if self._compiler is not None:
                    self._compiler.close()

    def _accept(
        self, request_state: RequestState, position: int, choice: int, update: RequestUpdate
    ) -> Progress | None:
        try:
            delta = request_state.accept(update)
        except FerruleError as error:
            self.engine.abort(update.request_id)
            return Progress(position, Delta(choice, finish_reason="error"), error)
        if delta is None or delta.finish_reason is not None:
            self.engine.abort(update.request_id)
        if delta is None:
            return None
        if delta.finish_reason is not None:
            request_state.finish(update.request_id)
        return Progress(position, delta)

    def _constraints(
        self, request_state: RequestState, compiled: _Compiled
    ) -> Sequence[Constraint | None]:
        """A grammar that a batch shares is compiled once, or runs into its timeout once."""
        grammar, number = request_state.grammar, request_state.num_choices
        if grammar is None:
            return [None] * number
        if self._compiler is None:
            vocabulary = self._text.vocabulary(self.engine.config.spec)
            self._compiler = GrammarCompiler(vocabulary, self._text_options.grammar_timeout)
        if (grammar, number) not in compiled:
            try:
                compiled[grammar, number] = self._compiler.compile(grammar, number)[0]
            except InvalidRequestError as error:
                compiled[grammar, number] = error
        if isinstance(outcome := compiled[grammar, number], InvalidRequestError):
            raise outcome
        return outcome.copies(number)
