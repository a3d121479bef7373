"""Renders a chat request as a prompt, with the reasoning effort that it asks for."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.request import ChatRequest, ReasoningEffort
from ferrule.frontend.tokenizer import TemplateRefusedError, TokenizedPrompt, Tokenizer

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")


def chat_prompt(
    chat: ChatRequest,
    tokenizer: Tokenizer,
    parser_config: ParserConfig,
    most_tokens: int | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> TokenizedPrompt:
    """A template variable comes from `chat_template_kwargs`, else from `reasoning_effort`, else
    from the server's `defaults`."""
    tools = [tool.model_dump(exclude_none=True) for tool in chat.tools or ()]
    render = partial(
        tokenizer.encode_chat,
        chat.messages,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        add_special_tokens=chat.add_special_tokens,
        most_tokens=most_tokens,
    )

    def encode(**settings: Any) -> TokenizedPrompt:
        try:
            return render(tools=tools, **settings)
        except TemplateRefusedError:
            if (filled := list(map(_with_every_key, tools))) == tools:
                raise
            return render(tools=filled, **settings)

    given, effort = chat.chat_template_kwargs or {}, chat.reasoning_effort
    base = dict(defaults or {})
    if effort is None:
        return encode(template_variables=base | given)

    template = tokenizer.chat_template(tools)
    switch = next((name for name in _SWITCHES if _reads(template, name)), None)
    has_levels = _reads(template, "reasoning_effort")
    if switch:
        base[switch] = effort != "none"
    # A template may refuse the levels that its model was not trained on.
    for level in _nearest_first(effort) if has_levels else ():
        with suppress(TemplateRefusedError):
            variables = base | {"reasoning_effort": level} | given
            prompt = encode(template_variables=variables)
            break
    else:
        variables = base | given
        prompt = encode(template_variables=variables)

    wants_none = effort == "none" and not given.keys() & {"reasoning_effort", *_SWITCHES}
    if not (wants_none and parser_config.thinks and chat.add_generation_prompt):
        return prompt
    # A model with no way to turn its reasoning off is shown that it has ended.
    (opener, closer), ending = parser_config.think_tags, (prompt.text or "").rstrip()
    if ending.endswith(opener):
        return encode(template_variables=variables, reply_start=f"\n{closer}\n\n")
    if closer in template and not (switch or has_levels or ending.endswith(closer)):
        return encode(template_variables=variables, reply_start=f"{opener}\n\n{closer}\n\n")
    return prompt


def _with_every_key(tool: dict[str, Any]) -> dict[str, Any]:
    """For templates that fail on a function with no description or parameters, as Hermes's do."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return tool | {"function": function}


def _reads(template: str, variable: str) -> bool:
    """Whether a Jinja tag names the variable. A message's key of that name does not count."""
    return re.search(rf"""{{[{{%][^}}]*(?<![\w.'"]){variable}\b""", template) is not None


def _nearest_first(effort: ReasoningEffort) -> list[str]:
    if effort == "none":
        return [effort, *_LEVELS]
    place = _LEVELS.index(effort)
    return sorted(_LEVELS, key=lambda level: abs(_LEVELS.index(level) - place))
