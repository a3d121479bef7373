"""The fields that chat completions and `/tokenize` both pass to the chat template."""

from typing import Any

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.request import ChatRequest, Function, ReasoningEffort, Tool
from ferrule.server.base_request import JsonObject, ListOf
from ferrule.server.custom_tools import AnyTool, CustomTool


class ChatTemplateFields(JsonObject):
    """The fields beside `messages` that go into a chat's prompt."""

    tools: ListOf[AnyTool] | None = None
    functions: ListOf[Function] | None = None
    documents: ListOf[dict[str, Any]] | None = None
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _chat_request(self, **overrides: Any) -> ChatRequest:
        if self.tools and self.functions:
            raise InvalidRequestError("functions: give either this or tools", "functions")
        fields = self.values_for(ChatRequest)
        fields["tools"] = [
            *(t.as_function() if isinstance(t, CustomTool) else t for t in self.tools or ()),
            *(Tool(function=function) for function in self.functions or ()),
        ]
        if self.documents is not None:
            variables = self.chat_template_kwargs or {}
            fields["chat_template_kwargs"] = {"documents": self.documents} | variables
        return ChatRequest(**fields | overrides)
