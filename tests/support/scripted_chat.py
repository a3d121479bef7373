"""Chat test support: a tiny model with reasoning and tool tokens, tools and a scripted model."""

from dataclasses import replace
from itertools import count, pairwise

import transformers

from ferrule.core.request import RequestLimits, RequestUpdate, TokenLogprobs
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.prompt.renderer import ChatRenderer
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.delta import Delta, ToolCall
from ferrule.frontend.input_processor import InputProcessor, ProcessorConfig
from ferrule.frontend.options import TextOptions
from ferrule.frontend.params import RequestOptions, SamplingParams
from ferrule.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import save_tiny_model

# As in real vocabularies, some are special tokens and some are only added.
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = ["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
ID_OF = {marker: token_id for token_id, marker in enumerate(ADDED + SPECIAL, 259)}
VOCAB_SIZE = 272

TEMPLATE = """\
{% for tool in tools or [] %}tool {{ tool | tojson }}
{% endfor %}
{% for message in messages %}<start>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor -%}
<end>
{% endfor %}
{% if add_generation_prompt %}<start>assistant
{% if reasoning_effort == "high" %}<think>
{% elif reasoning_effort == "none" %}<think></think>
{% endif %}{% endif %}"""

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 7]}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", 'Zürich "}</tool_call>']}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}},
    {"type": "function", "function": {"name": "time", "strict": True}},
]


def named(name):
    return {"type": "function", "function": {"name": name}}


def add_markers(tokenizer, *, leave_out=()):
    tokenizer.add_tokens(ADDED)
    tokenizer.add_tokens([m for m in SPECIAL if m not in leave_out], special_tokens=True)
    return tokenizer


def save_chat_model(folder, **overrides):
    folder = save_tiny_model(folder, vocab_size=VOCAB_SIZE, **overrides)
    tokenizer = add_markers(transformers.AutoTokenizer.from_pretrained(folder))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def render(tokenizer, messages, **fields):
    renderer = ChatRenderer(tokenizer, ParserConfig.of(tokenizer, TextOptions()))
    return renderer.render(ChatRequest(messages=messages, **fields))


class ScriptedModel:
    """Stands in for an engine, and feeds scripted tokens through the real frontend."""

    def __init__(self, source, template=TEMPLATE, context=4096, parser_config=None):
        self.tokenizer = tokenizer = Tokenizer(source, template)
        parser_config = parser_config or ParserConfig.of(tokenizer, TextOptions())
        text = ProcessorConfig(tokenizer, parser_config, {})
        self.input_processor = InputProcessor(text, RequestLimits(len(source), context, 20))

    def ids(self, script):
        """Tokenizes a script, split at each `¦`: `<¦think>` is spelled in ordinary tokens."""
        parts = (self.tokenizer.encode(p, add_special_tokens=False) for p in script.split("¦"))
        return [token_id for part in parts for token_id in part.token_ids]

    def chat(self, **fields):
        chat = {name: fields.pop(name) for name in fields.keys() & ChatRequest.model_fields}
        chat = {"messages": [{"role": "user", "content": "Hi"}]} | chat
        return self.input_processor.chat(
            ChatRequest(**chat), SamplingParams(max_tokens=None, **fields), RequestOptions()
        )

    def run_script(self, request_state, script, cuts=None, ending="stop"):
        """Returns each choice's deltas: one for each token, or for each run between `cuts`."""
        token_ids = self.ids(script) if isinstance(script, str) else script
        token_ids = token_ids + [self.tokenizer.source.eos_token_id] * (ending == "stop")
        choices = []
        for request in request_state.start(count()):
            stops = [at for at, i in enumerate(token_ids, 1) if i in request.params.stop_token_ids]
            length, reason = (stops[0], "stop") if stops else (len(token_ids), ending)
            inner = sorted(set(range(1, length)) & set(range(length) if cuts is None else cuts))
            choices.append(deltas := [])
            for start, end in pairwise([0, *inner, length]):
                update = RequestUpdate(request.request_id, token_ids[start:end])
                update.finish_reason = reason if end == length else None
                if request.params.logprobs is not None:
                    update.logprobs = [TokenLogprobs(i, -1.0, 1, [], []) for i in update.token_ids]
                deltas.append(request_state.accept(update))
                if deltas[-1].finish_reason:
                    break
        return choices

    def reply(self, script, ending="stop", **fields):
        """Returns the whole reply, and checks that the grouping of tokens does not change it."""
        (streamed,) = map(joined, self.run_script(self.chat(**fields), script, None, ending))
        (whole,) = map(joined, self.run_script(self.chat(**fields), script, (), ending))
        assert _without_ids(streamed) == _without_ids(whole)
        return streamed


def joined(deltas):
    whole = Delta(deltas[0].index)
    for delta in deltas:
        whole.extend(delta)
    return whole


def _without_ids(delta):
    """Blanks the ids of the tool calls, which are random."""
    events = [replace(e, id="") if isinstance(e, ToolCall) else e for e in delta.events]
    return replace(delta, events=events)


def calls_of(delta):
    return [(call.name, call.arguments) for call in delta.tool_calls]
