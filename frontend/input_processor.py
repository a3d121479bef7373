"""Makes a checked, tokenized request of what a user asks. Every front goes through here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ferrule.core.config import EngineConfig, EngineOptions, ModelSpec, Task
from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import RequestLimits
from ferrule.core.sampling import SamplingParams
from ferrule.frontend import params as frontend_params
from ferrule.frontend.chat.grammar import reply_grammar
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.prompt import chat_prompt
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.checkpoint.generation_config import load_sampling_defaults, with_defaults
from ferrule.frontend.options import TextOptions
from ferrule.frontend.params import RequestOptions, StructuredOutputsParams
from ferrule.frontend.pooling.request import Pooler, Pooling, PoolingParams
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.structured_output.definition import GrammarWriter
from ferrule.frontend.structured_output.matcher import Vocabulary
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer
from ferrule.frontend.tokenizer_loader import load_tokenizer

logger = logging.getLogger(__name__)

_ABILITIES: dict[Task, tuple[Task, ...]] = {
    "generate": ("generate",),
    "embed": ("embed", "score"),
    "score": ("score",),
}


@dataclass(frozen=True, slots=True)
class ProcessorConfig:
    """All that the front reads from a checkpoint. It loads while the engine does."""

    tokenizer: Tokenizer
    parser_config: ParserConfig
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
        parser_config = ParserConfig.of(tokenizer, text)
        template_defaults = text.default_chat_template_kwargs or {}
        if config.spec.pooling is not None:
            pooler = Pooler.load(config, text, tokenizer)
            return cls(tokenizer, parser_config, {}, pooler, template_defaults)
        defaults = load_sampling_defaults(config, text)
        logger.info(
            "text: tool calls %s, reasoning %s, sampling defaults %s",
            parser_config.calls.name if parser_config.calls else "only when required",
            "split from the answer" if parser_config.thinks else "not split",
            defaults or "none",
        )
        return cls(tokenizer, parser_config, defaults, None, template_defaults)

    def vocabulary(self, spec: ModelSpec) -> Vocabulary | None:
        if (source := self.tokenizer.source) is None:
            return None
        text = source.backend_tokenizer.to_str()
        return Vocabulary(text, len(source), spec.vocab_size, spec.eos_token_ids)


class InputProcessor:
    """Safe in any thread, and slow for long text. A refusal is an `InvalidRequestError`."""

    def __init__(self, text: ProcessorConfig, limits: RequestLimits) -> None:
        self.tokenizer = text.tokenizer
        self.sampling_defaults = text.sampling_defaults
        self.limits = limits
        self.tasks = _ABILITIES[limits.task]
        self._parser_config = text.parser_config
        self._pooler = text.pooler
        self._template_defaults = text.template_defaults

    def require(self, task: Task) -> None:
        if task not in self.tasks:
            raise InvalidRequestError(
                f"model: it cannot {task}; it can {' and '.join(self.tasks)}", "model"
            )

    def default_params(self) -> SamplingParams:
        return frontend_params.SamplingParams(**with_defaults(self.sampling_defaults, {}))

    def completion(
        self,
        prompts: Sequence[str | TokenizedPrompt],
        params: SamplingParams,
        request_options: RequestOptions,
        *,
        add_special_tokens: bool = True,
    ) -> RequestState:
        self.require("generate")
        with RequestState(self.tokenizer, self.limits).preparing() as request_state:
            request_state.set_params(params, request_options)
            most = self._most_tokens(request_options)
            try:
                request_state.set_prompts(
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
                index = len(request_state.prompts)  # those before it were accepted
                raise error.reworded(f"{error} (in prompt[{index}])") from None
            if form := _form(params):
                writer = GrammarWriter()
                request_state.grammar = writer.finish(writer.structured(form), "structured_outputs")
        return request_state

    def chat(
        self, chat: ChatRequest, params: SamplingParams, request_options: RequestOptions
    ) -> RequestState:
        self.require("generate")
        with RequestState(self.tokenizer, self.limits).preparing() as request_state:
            request_state.set_params(params, request_options)
            prompt, form = self.render(chat, self._most_tokens(request_options)), _form(params)
            request_state.set_prompts([prompt])
            structure = ResponseStructure.of(
                chat, prompt.text or "", self._parser_config, is_structured=form is not None
            )
            request_state.set_structure(
                structure, reply_grammar(chat, structure, form, self.tokenizer)
            )
        return request_state

    def embedding(
        self,
        inputs: Sequence[str | TokenizedPrompt],
        params: PoolingParams,
        request_options: RequestOptions,
        *,
        add_special_tokens: bool | None = None,
    ) -> Pooling:
        return self._pooler_for("embed").embedding(
            inputs, params, request_options, self.limits, add_special_tokens=add_special_tokens
        )

    def scoring(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        request_options: RequestOptions,
    ) -> Pooling:
        return self._pooler_for("score").scoring(
            queries, documents, params, request_options, self.limits
        )

    def render(self, chat: ChatRequest, most_tokens: int | None = None) -> TokenizedPrompt:
        return chat_prompt(
            chat, self.tokenizer, self._parser_config, most_tokens, self._template_defaults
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

    def _most_tokens(self, request_options: RequestOptions) -> int | None:
        """For refusing text that cannot fit: tokenizing it would take seconds to find that out."""
        return self.limits.max_model_len if request_options.truncate_prompt_tokens is None else None


def _form(params: SamplingParams) -> StructuredOutputsParams | None:
    return params.structured_outputs if isinstance(params, frontend_params.SamplingParams) else None
