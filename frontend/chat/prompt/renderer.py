"""Renders a chat request with the model's chat template, and tokenizes the result."""

import json
from collections.abc import Mapping
from typing import Any

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.prompt.template import THINKING_SWITCHES, ChatTemplate
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer
from ferrule.frontend.tool_formats import HERMES


class ChatRenderer:
    """Turns chat requests into prompts. Thread-safe."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser_config: ParserConfig,
        default_variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._parser_config = parser_config
        self._default_variables = dict(default_variables or {})
        self._templates: dict[str, ChatTemplate] = {}  # by Jinja text

    def render(self, chat: ChatRequest, max_model_len: int | None = None) -> TokenizedPrompt:
        """Renders the template once. Text that cannot fit `max_model_len` is refused untokenized.

        A template variable comes from `chat_template_kwargs`, else from `reasoning_effort`, else
        from the server's defaults.
        """
        tokenizer, given = self._tokenizer, chat.chat_template_kwargs or {}
        tools = [tool.model_dump(exclude_none=True) for tool in chat.tools or ()]
        template = self._template(tokenizer.chat_template(tools))
        if chat.add_generation_prompt and chat.continue_final_message:
            raise InvalidRequestError(
                "continue_final_message: it needs add_generation_prompt to be false",
                "continue_final_message",
            )
        effort = template.effort_variables(chat.reasoning_effort, given)
        variables = self._default_variables | effort | given
        template.check_variables(variables)
        arguments = template.adapt(chat.messages, tools) | {
            **variables,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        text = template.apply(tokenize=False, **arguments)
        suffix = self._empty_reasoning(chat, template, text)
        text += suffix
        if chat.add_special_tokens or not template.sanitizes_control_tokens:
            return tokenizer.encode(
                text,
                add_special_tokens=chat.add_special_tokens,
                max_model_len=max_model_len,
                field="messages",
            )
        # transformers keeps a user's control tokens as text only when it renders straight to ids,
        # and then returns no text. So a tokenizer that asks for this costs a second rendering.
        tokenizer.check_prompt(text, "messages", max_model_len)
        if suffix:  # Jinja drops a template's last newline, which would no longer be last
            jinja = template.text.removesuffix("\n") + f"{{{{ {json.dumps(suffix)} }}}}"
            arguments["chat_template"] = jinja
        ids = template.apply(return_dict=False, tokenizer_kwargs={"verbose": False}, **arguments)
        return TokenizedPrompt(ids, text)

    def _template(self, text: str) -> ChatTemplate:
        if text not in self._templates:
            source = self._tokenizer.require_source("messages")
            tool_format = self._parser_config.tool_format or HERMES
            self._templates[text] = ChatTemplate(source, text, tool_format)
        return self._templates[text]

    def _empty_reasoning(self, chat: ChatRequest, template: ChatTemplate, prompt: str) -> str:
        """Returns the suffix that ends the reasoning, if the template cannot turn it off itself."""
        given = (chat.chat_template_kwargs or {}).keys() & {"reasoning_effort", *THINKING_SWITCHES}
        is_off = chat.reasoning_effort == "none" and not given
        if not (is_off and self._parser_config.has_reasoning and chat.add_generation_prompt):
            return ""
        (start, end), prompt = self._parser_config.think_tags, prompt.rstrip()
        if prompt.endswith(start):
            usual = f"\n{end}\n\n"
        elif end in template.text and not (template.controls_reasoning or prompt.endswith(end)):
            usual = f"{start}\n\n{end}\n\n"
        else:
            return ""
        # The next turn finds all of this prompt cached only if the history is spaced alike.
        is_alike = "".join(template.reply_opening.split()) == "".join(usual.split())
        return template.reply_opening if is_alike else usual
