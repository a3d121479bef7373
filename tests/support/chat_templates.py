"""Chat templates with the quirks of real families, and chat requests to a scripted model."""

import json

import msgspec
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ferrule.server.json_body import parse_object
from ferrule.server.openai.protocol import ChatCompletionRequest
from ferrule.server.openai.replies import ChatReply
from ferrule.server.options import HttpOptions
from tests.support.scripted_chat import joined

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_TURNS_ALTERNATE = """
{%- set turn = namespace(is_users=true) %}
{%- for m in messages if m.role != "system" and m.role != "tool" and not m.tool_calls %}
{%- if (m.role == "user") != turn.is_users %}{{ raise_exception("turns alternate") }}{% endif %}
{%- set turn.is_users = not turn.is_users %}
{%- endfor %}"""
_SHORT_ID = """
{%- macro short(id) %}
{%- if id | length != 9 or not id.isalnum() %}{{ raise_exception("bad id") }}{% endif %}
{{- id }}
{%- endmacro %}"""

# It leaves out roles that it does not know, and has a switch for reasoning.
QWEN = (
    _TOOLS
    + """
{%- for m in messages if m.role in ("system", "user", "assistant", "tool") %}<start>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content.strip() }}</think>{% endif %}
{{- m.content.lstrip() }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>
{% endfor %}<start>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}"""
)
# It refuses a later system message, and keeps only the reasoning since the last user turn.
QWEN3_5 = (
    _TOOLS
    + """
{%- for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("system first") }}{% endif -%}
<start>{{ m.role }}
{% if m.role == "assistant" and "user" not in messages[loop.index:] | map(attribute="role") -%}
<think>
{{ m.reasoning_content | trim }}</think>
{%- endif %}
{{- m.content | trim }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>
{% endfor %}<start>assistant
<think>
{{ "" }}"""
)
# It walks the arguments, so they must be a mapping.
WALKING = (
    _TOOLS
    + """
{%- for m in messages %}<start>{{ m.role + ": " + m.content }}
{%- for call in m.tool_calls %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {
{%- for key, value in call.function.arguments.items() %}"{{ key }}": {{ value | tojson }},
{%- endfor %}}}
{%- endfor %}<end>
{%- endfor %}<start>"""
)
# It joins the arguments to text, so they must be a string. It always opens its reasoning.
DEEPSEEK = (
    _TOOLS
    + """
{%- for m in messages %}<start>{{ m.role + ": " + m.content.split("</think>")[-1] }}
{%- for call in m.tool_calls %}<tool_call>{"name": "{{ call.function.name }}",
{{- ' "arguments": ' + call.function.arguments }}}
{%- endfor %}<end>
{%- endfor %}<start><think>
{{ "" }}
"""
)
LLAMA = (
    _TOOLS
    + """
{%- for m in messages %}<start>{{ "ipython" if m.role == "tool" else m.role }}
{% if "tool_calls" in m %}
{%- if m.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}{% endif %}
{%- set function = m.tool_calls[0].function -%}
{"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}<end>
{%- endfor %}<start>assistant"""
)
MISTRAL = (
    _TOOLS
    + _SHORT_ID
    + _TURNS_ALTERNATE
    + """
{%- for m in messages %}
{%- if m.tool_calls %}[TOOL_CALLS]
{%- for call in m.tool_calls %}{{ call.function | tojson }}#{{ short(call.id) }}{% endfor %}
{%- elif m.role == "tool" %}[RESULT]{{ m.content }}#{{ short(m.tool_call_id) }}
{%- else %}[{{ m.role }}]{{ m.content }}{% endif %}
{%- endfor %}"""
)
NEWER_MISTRAL = (
    _TOOLS
    + _TURNS_ALTERNATE
    + """
{%- if reasoning_effort is defined %}
{%- if reasoning_effort not in ("none", "high") %}{{ raise_exception("two levels") }}{% endif -%}
[effort {{ reasoning_effort }}]
{%- endif %}
{%- for m in messages %}[{{ m.role }}]
{%- if m.role == "assistant" and not m.content and not m.tool_calls %}
{{- raise_exception("a reply is not empty") }}
{%- endif %}
{%- if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}
{%- for call in m.tool_calls -%}
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}
{%- endfor %}"""
)
# It knows nothing of calls, which Ferrule can still force.
GEMMA = """
{%- for m in messages %}
{%- if (m.role == "user") != (loop.index is odd) %}{{ raise_exception("alternate") }}{% endif -%}
<start>{{ m.role }} {{ m.content | trim }}<end>
{%- endfor %}<start>model"""

HELLO = {"role": "user", "content": "Hello"}


def prepared(model, options=None, **fields):
    """Parses and prepares an HTTP chat request, and returns its `ChatReply` before any token."""
    options = options or HttpOptions()
    sent = json.dumps({"model": "scripted", "messages": [HELLO]} | fields).encode()
    body = ChatCompletionRequest.model_validate(
        parse_object(bytearray(sent), options.max_json_depth)
    )
    body.refuse_unsupported()
    return ChatReply(body, body.prepare(model.input_processor, options))


def prompt_of(model, **fields):
    return prepared(model, **fields).request_state.prompts[0].text


def answered(model, script, ending="stop", **fields):
    """Runs a script, and returns the choice that the `openai` package parses from the reply."""
    reply = prepared(model, **fields)
    (deltas,) = model.run_script(reply.request_state, script, ending=ending)
    if not reply.body.stream:
        return ChatCompletion.model_validate(_received(reply.whole([joined(deltas)]))).choices[0]
    state = ChatCompletionStreamState()
    for chunk in chunks_of(reply, deltas):
        state.handle_chunk(ChatCompletionChunk.construct(**_received(chunk)))
    return state.current_completion_snapshot.choices[0]


def chunks_of(reply, deltas):
    return [chunk for delta in deltas for chunk in reply.events(delta)]


def _received(fields):
    return json.loads(msgspec.json.encode(fields))
