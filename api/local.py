"""An engine in the caller's process, with the intake in front of it."""

import threading
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from ferrule.core.config import EngineOptions
from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.core.plugins import Plugins
from ferrule.core.request import Constraint, RequestUpdate
from ferrule.inputs import map_naming_refused
from ferrule.server.chat.dialect import Dialect
from ferrule.server.checkpoint import resolve_config
from ferrule.server.detokenizer import Delta
from ferrule.server.generation import Generation
from ferrule.server.grammar.compiler import GrammarCompiler
from ferrule.server.grammar.definition import Grammar
from ferrule.server.grammar.matcher import Matcher
from ferrule.server.intake import Intake, ModelText
from ferrule.server.options import TextOptions
from ferrule.server.ranks.launch import check_single_engine, launch_engine
from ferrule.server.tokenizer import Tokenizer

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
        self._text = ModelText.load(config, text_options)
        self.engine = launch_engine(config, plugins)
        self.intake = Intake(self._text, self.engine.request_limits)
        self._text_options = text_options
        self._compiler: GrammarCompiler | None = None
        self._request_ids = count()
        self._turn = threading.RLock()
        self._is_closed = False

    def intake_with_template(self, chat_template: str) -> Intake:
        if "{{" not in chat_template and "{%" not in chat_template:
            raise InvalidRequestError(
                "chat_template: give a Jinja template's text", "chat_template"
            )
        tokenizer = Tokenizer(self._text.tokenizer.source, chat_template)
        dialect = Dialect.of(tokenizer, self._text_options)
        return Intake(replace(self._text, tokenizer=tokenizer, dialect=dialect), self.intake.limits)

    def run(
        self, generations: Sequence[Generation], field: str = "prompts"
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
                generation = generations[position]
                requests = generation.start(self._request_ids)
                constraints = self._constraints(generation, compiled)
                for choice, request in enumerate(requests):
                    owners[request.request_id] = position, choice
                    self.engine.add(request, constraints[choice])

            try:
                map_naming_refused(add, range(len(generations)), field)
                while self.engine.has_work:
                    for update in self.engine.step():
                        # Unowned if a second Ctrl-C cut an earlier call's cleanup short.
                        if (owner := owners.get(update.request_id)) is None:
                            self.engine.abort(update.request_id)
                        elif progress := self._accept(generations[owner[0]], *owner, update):
                            yield progress
            finally:
                for request_id in owners:
                    self.engine.abort(request_id)
                for generation in generations:
                    generation.abort()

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
        self, generation: Generation, position: int, choice: int, update: RequestUpdate
    ) -> Progress | None:
        try:
            delta = generation.accept(update)
        except FerruleError as error:
            self.engine.abort(update.request_id)
            return Progress(position, Delta(choice, finish_reason="error"), error)
        if delta is None or delta.finish_reason is not None:
            self.engine.abort(update.request_id)
        if delta is None:
            return None
        if delta.finish_reason is not None:
            generation.finish(update.request_id)
        return Progress(position, delta)

    def _constraints(
        self, generation: Generation, compiled: _Compiled
    ) -> Sequence[Constraint | None]:
        """A grammar that a batch shares is compiled once, or runs into its timeout once."""
        grammar, number = generation.grammar, generation.num_choices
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
