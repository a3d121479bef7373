"""Makes a checked, tokenized request of what a user asks. Every front goes through here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ferrule.core.config import EngineConfig, EngineOptions, ModelSpec, Task
from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import RequestLimits
from ferrule.core.sampling import SamplingParams
from ferrule.server import params as front_params
from ferrule.server.chat.dialect import Dialect
from ferrule.server.chat.grammar import reply_grammar
from ferrule.server.chat.prompt import chat_prompt
from ferrule.server.chat.request import Chat
from ferrule.server.chat.shape import ReplyShape
from ferrule.server.defaults import load_sampling_defaults, with_defaults
from ferrule.server.generation import Generation
from ferrule.server.grammar.definition import GrammarWriter
from ferrule.server.grammar.matcher import Vocabulary
from ferrule.server.options import TextOptions
from ferrule.server.params import Handling, StructuredOutputsParams
from ferrule.server.pooling import Pooler, Pooling, PoolingParams
from ferrule.server.tokenizer import Prompt, Tokenizer
from ferrule.server.tokenizer_loader import load_tokenizer

logger = logging.getLogger(__name__)

_ABILITIES: dict[Task, tuple[Task, ...]] = {
    "generate": ("generate",),
    "embed": ("embed", "score"),
    "score": ("score",),
}


@dataclass(frozen=True, slots=True)
class ModelText:
    """All that the front reads from a checkpoint. It loads while the engine does."""

    tokenizer: Tokenizer
    dialect: Dialect
    sampling_defaults: dict[str, Any]
    pooler: Pooler | None = None
    template_defaults: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, config: EngineConfig, text: TextOptions) -> Self:
        name = text.tokenizer or config.model
        revision = text.tokenizer_revision or (config.revision if name == config.model else None)
        source = EngineOptions(model=name, revision=revision, download_dir=config.download_dir)
        tokenizer = load_tokenizer(
            source, text.chat_template, pools=config.spec.pooling is not None
        )
        dialect = Dialect.of(tokenizer, text)
        template_defaults = text.default_chat_template_kwargs or {}
        if config.spec.pooling is not None:
            pooler = Pooler.load(config, text, tokenizer)
            return cls(tokenizer, dialect, {}, pooler, template_defaults)
        defaults = load_sampling_defaults(config, text)
        logger.info(
            "text: tool calls %s, reasoning %s, sampling defaults %s",
            dialect.calls.name if dialect.calls else "only when required",
            "split from the answer" if dialect.thinks else "not split",
            defaults or "none",
        )
        return cls(tokenizer, dialect, defaults, None, template_defaults)

    def vocabulary(self, spec: ModelSpec) -> Vocabulary | None:
        if (source := self.tokenizer.source) is None:
            return None
        text = source.backend_tokenizer.to_str()
        return Vocabulary(text, len(source), spec.vocab_size, spec.eos_token_ids)


class Intake:
    """Safe in any thread, and slow for long text. A refusal is an `InvalidRequestError`."""

    def __init__(self, text: ModelText, limits: RequestLimits) -> None:
        self.tokenizer = text.tokenizer
        self.sampling_defaults = text.sampling_defaults
        self.limits = limits
        self.tasks = _ABILITIES[limits.task]
        self._dialect = text.dialect
        self._pooler = text.pooler
        self._template_defaults = text.template_defaults

    def require(self, task: Task) -> None:
        if task not in self.tasks:
            raise InvalidRequestError(
                f"model: it cannot {task}; it can {' and '.join(self.tasks)}", "model"
            )

    def default_params(self) -> SamplingParams:
        return front_params.SamplingParams(**with_defaults(self.sampling_defaults, {}))

    def completion(
        self,
        prompts: Sequence[str | Prompt],
        params: SamplingParams,
        handling: Handling,
        *,
        add_special_tokens: bool = True,
    ) -> Generation:
        self.require("generate")
        with Generation(self.tokenizer, self.limits).preparing() as generation:
            generation.set_params(params, handling)
            most = self._most_tokens(handling)
            try:
                generation.set_prompts(
                    self.tokenizer.encode(
                        p, add_special_tokens=add_special_tokens, most_tokens=most
                    )
                    if isinstance(p, str)
                    else p
                    for p in prompts
                )
            except InvalidRequestError as error:
                if len(prompts) == 1 or error.field != "prompt":
                    raise
                index = len(generation.prompts)  # those before it were accepted
                raise error.reworded(f"{error} (in prompt[{index}])") from None
            if form := _form(params):
                writer = GrammarWriter()
                generation.grammar = writer.finish(writer.structured(form), "structured_outputs")
        return generation

    def chat(self, chat: Chat, params: SamplingParams, handling: Handling) -> Generation:
        self.require("generate")
        with Generation(self.tokenizer, self.limits).preparing() as generation:
            generation.set_params(params, handling)
            prompt, form = self.render(chat, self._most_tokens(handling)), _form(params)
            generation.set_prompts([prompt])
            shape = ReplyShape.of(
                chat, prompt.text or "", self._dialect, is_structured=form is not None
            )
            generation.set_shape(shape, reply_grammar(chat, shape, form, self.tokenizer))
        return generation

    def embedding(
        self,
        inputs: Sequence[str | Prompt],
        params: PoolingParams,
        handling: Handling,
        *,
        add_special_tokens: bool | None = None,
    ) -> Pooling:
        return self._pooler_for("embed").embedding(
            inputs, params, handling, self.limits, add_special_tokens=add_special_tokens
        )

    def scoring(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        handling: Handling,
    ) -> Pooling:
        return self._pooler_for("score").scoring(queries, documents, params, handling, self.limits)

    def render(self, chat: Chat, most_tokens: int | None = None) -> Prompt:
        return chat_prompt(
            chat, self.tokenizer, self._dialect, most_tokens, self._template_defaults
        )

    def decode(self, token_ids: list[int]) -> str:
        for token_id in token_ids:
            if not 0 <= token_id < self.limits.vocab_size:
                raise InvalidRequestError(
                    f"tokens: {token_id!r:.40} is not a token id from 0 to "
                    f"{self.limits.vocab_size - 1}",
                    "tokens",
                )
        return self.tokenizer.decode(token_ids)

    def _pooler_for(self, task: Task) -> Pooler:
        self.require(task)
        assert self._pooler is not None
        return self._pooler

    def _most_tokens(self, handling: Handling) -> int | None:
        """For refusing text that cannot fit: tokenizing it would take seconds to find that out."""
        return self.limits.max_model_len if handling.truncate_prompt_tokens is None else None


def _form(params: SamplingParams) -> StructuredOutputsParams | None:
    return params.structured_outputs if isinstance(params, front_params.SamplingParams) else None
