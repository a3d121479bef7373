"""Applies a Jinja chat template, after adapting messages, tools and reasoning effort to it."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerFast

from ferrule.core.errors import InvalidRequestError
from ferrule.core.tool_format import ToolCallFormat
from ferrule.frontend.chat.messages import ROLES, Message, normalize_messages, turn
from ferrule.frontend.chat.prompt.template_probes import (
    ANSWER,
    QUESTION,
    RULE,
    needed_rewrites,
    rewritten,
    shows,
    tool_exchange,
)
from ferrule.frontend.chat.prompt.tool_prompt import with_tool_prompt
from ferrule.frontend.chat.request import ReasoningEffort
from ferrule.frontend.checkpoint.files import one_line
from ferrule.frontend.spelling import intended_name
from ferrule.frontend.tool_formats import HERMES

THINKING_SWITCHES = ("enable_thinking", "thinking")

_Tool = dict[str, Any]

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_TOOL_VARIABLES = ("tools", "xml_tools", "available_tools")
_FUNCTION_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_SAMPLE_FUNCTION = {
    "name": "sample_tool",
    "description": "Runs sample_tool.",
    "parameters": {
        "type": "object",
        "properties": {"x": {"type": "string", "description": "A text."}},
        "required": ["x"],
    },
}


class ChatTemplate:
    """Adapts requests to one chat template, and applies it.

    OpenAI's API allows more than many templates do. The constructor probes the template with small
    samples, so that a request is changed only as the template needs and renders at the first try.
    """

    def __init__(
        self, source: PreTrainedTokenizerFast, text: str, tool_format: ToolCallFormat
    ) -> None:
        self.text = text
        self.sanitizes_control_tokens = getattr(source, "sanitize_control_tokens", False)
        """Whether the tokenizer encodes a control token that a user typed as ordinary text."""
        self._source = source
        self._reserved = inspect.signature(source.apply_chat_template).parameters.keys()
        self._quoted_words = frozenset(re.findall(r"""(?<=["'])[\w -]+(?=["'])""", text))

        self._tools_variable = next(filter(self._shows_tools_in, _TOOL_VARIABLES), None)
        self._tool_format = tool_format
        # A model that is told of its tools in Hermes's format must see its history in it too.
        has_tool_turns = self._tools_variable is not None or tool_format != HERMES
        self._switch = next(filter(self._reads, THINKING_SWITCHES), None)
        # Some templates show earlier reasoning only while the model is to reason.
        switched = {} if self._refuses([], **self._switched(True)) else self._switched(True)
        probe = partial(self._probe, **switched)
        self._rewrites = needed_rewrites(probe, tool_format, has_tool_turns=has_tool_turns)
        self.reply_opening = self._reply_opening()
        """What the history has between a generation prompt and a reply that did not reason."""
        story = [QUESTION, ANSWER, turn("narrator", "sample_story")]
        self._takes_any_role = shows(self._probe(story), story)

        self._required_function_keys = {
            key
            for key in _FUNCTION_DEFAULTS
            if self._refuses([{k: v for k, v in _SAMPLE_FUNCTION.items() if k != key}])
        }
        efforts = ("none", *_EFFORTS) if self._reads("reasoning_effort") else ()
        self.controls_reasoning = bool(self._switch or efforts)
        """Whether the template reads `reasoning_effort` or one of `THINKING_SWITCHES`."""
        # A template may refuse the efforts that its model was not trained on.
        self._accepted_efforts = {
            (effort, is_on)
            for effort in efforts
            for is_on in (False, True)
            if not self._refuses([], reasoning_effort=effort, **self._switched(is_on))
        }

    def apply(self, **arguments: Any) -> Any:
        """Calls `apply_chat_template`, which runs the template in Jinja's sandbox."""
        arguments.setdefault("chat_template", self.text)
        try:
            return self._source.apply_chat_template(**arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequestError(
                f"messages: the chat template refused them ({one_line(error)})", "messages"
            ) from None

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """Refuses a variable that would set an argument of `apply_chat_template`."""
        if taken := (variables.keys() & self._reserved) - {"documents"}:
            raise InvalidRequestError(
                f"chat_template_kwargs: {min(taken)!r} cannot be set", "chat_template_kwargs"
            )

    def adapt(self, messages: Sequence[Mapping[str, Any]], tools: list[_Tool]) -> dict[str, Any]:
        """Returns the arguments of `apply` that give the template these messages and tools."""
        conversation = normalize_messages(messages, self._adapt_role)
        if tools and self._tools_variable is None:
            conversation = with_tool_prompt(conversation, tools, self._tool_format)
        if not all(tool["function"].keys() >= self._required_function_keys for tool in tools):
            # The first operand keeps the order of the keys, and the last their values.
            tools = [
                t | {"function": t["function"] | _FUNCTION_DEFAULTS | t["function"]} for t in tools
            ]
        given = {self._tools_variable: tools} if tools and self._tools_variable else {}
        return given | {"conversation": rewritten(conversation, self._rewrites)}

    def effort_variables(
        self, effort: ReasoningEffort | None, overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the variables that ask for `effort`, or the nearest that the template accepts."""
        if effort is None:
            return {}
        variables = self._switched(effort != "none")
        is_on = bool(overrides.get(self._switch or "", effort != "none"))
        for nearest in _nearest_first(effort):
            if (nearest, is_on) in self._accepted_efforts:
                return variables | {"reasoning_effort": nearest}
        return variables

    def _adapt_role(self, role: str) -> str:
        if role in self._quoted_words:
            return role
        if role in ROLES:
            return "system" if role == "developer" else role
        if meant := intended_name(role, ROLES):
            raise ValueError(f"the role {role!r:.40} is not known; did you mean {meant!r}?")
        if not self._takes_any_role:  # most templates would silently leave the message out
            raise ValueError(f"the chat template has no role {role!r:.40}")
        return role

    def _switched(self, is_on: bool) -> dict[str, Any]:
        return {self._switch: is_on} if self._switch else {}

    def _reads(self, variable: str) -> bool:
        """Whether a Jinja tag names the variable. A message's key of that name does not count."""
        return re.search(rf"""{{[{{%][^}}]*(?<![\w.'"]){variable}\b""", self.text) is not None

    def _shows_tools_in(self, variable: str) -> bool:
        tools = {variable: [{"type": "function", "function": _SAMPLE_FUNCTION}]}
        prompts = [self._render(sample, **tools) for sample in ([QUESTION], [RULE, QUESTION])]
        if prompts == [None, None] and self._render([QUESTION]) is None:
            return self._reads(variable)  # it fails for another reason, so only its text can tell
        return any("sample_tool" in (prompt or "") for prompt in prompts)

    def _reply_opening(self) -> str:
        exchange = rewritten(tool_exchange(content=ANSWER["content"]), self._rewrites)
        prompt, later = self._probe([QUESTION]), self._probe(exchange)
        if not (prompt and later and later.startswith(prompt) and ANSWER["content"] in later):
            return ""
        return later[len(prompt) : later.index(ANSWER["content"])]

    def _probe(
        self,
        messages: list[Message],
        functions: Sequence[_Tool] = (_SAMPLE_FUNCTION,),
        **variables: Any,
    ) -> str | None:
        """Renders a test conversation with tools, if the template takes any."""
        if self._tools_variable:
            tools = [{"type": "function", "function": function} for function in functions]
            variables[self._tools_variable] = tools
        return self._render(messages, **variables)

    def _render(self, messages: list[Message], **variables: Any) -> str | None:
        """Renders a test conversation, or returns None if the template fails on it."""
        arguments = {"conversation": messages, "add_generation_prompt": True} | variables
        try:
            return str(self.apply(tokenize=False, **arguments))
        except InvalidRequestError:
            return None

    def _refuses(self, functions: list[_Tool], **variables: Any) -> bool:
        """Whether these functions or variables make the template fail where it otherwise works."""
        for sample in ([QUESTION], [RULE, QUESTION]):
            if self._probe(sample, [_SAMPLE_FUNCTION] * len(functions)) is not None:
                return self._probe(sample, functions, **variables) is None
        return False


def _nearest_first(effort: ReasoningEffort) -> list[str]:
    if effort == "none":
        return [effort, *_EFFORTS]
    index = _EFFORTS.index(effort)
    return sorted(_EFFORTS, key=lambda other: abs(_EFFORTS.index(other) - index))
