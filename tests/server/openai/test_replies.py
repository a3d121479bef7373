"""The replies that clients get for the exact tokens that a scripted model writes."""

import sys
from itertools import count

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import RequestUpdate
from ferrule.frontend.params import RequestOptions, SamplingParams
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.server.openai.protocol import ChatCompletionRequest
from ferrule.server.openai.replies import ChatReply
from tests.support.scripted_chat import ScriptedModel, add_markers, calls_of, joined, named

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [named("f"), named("g")]
F = '<tool_call>\n{"name": "f", "arguments": {"a": "x. y"}}\n</tool_call>'
G = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
CALL_F, CALL_G = ("f", '{"a": "x. y"}'), ("g", "{}")
THOUGHT = "<think>\nOne.\n\nTwo.\n</think>\n\n"
CONTINUED = {"add_generation_prompt": False, "continue_final_message": True}


@pytest.fixture(scope="module")
def qwen(tiny_llama):
    return ScriptedModel(add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama)))


@pytest.fixture(scope="module")
def mistral(tiny_llama):
    source = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    markers = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]
    source.add_tokens(markers, special_tokens=True)
    template = """{{ tools }}{% for message in messages %}{{ message.content }}
    {% for call in message.tool_calls %}[TOOL_CALLS]{{ call.function.name }}
    {{- '[CALL_ID]' + call.id }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}
    {% endfor %}"""
    return ScriptedModel(source, template)


@pytest.fixture(scope="module", params=["metaspace", "strip"])
def llama_2(request):
    """A SentencePiece model with either decoder, BOS before each text and a context of 256."""
    pieces = ["<unk>", "<s>", "</s>", "▁Yes", "▁no", "▁", *"abcdefHi"]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    strip = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(strip) if request.param == "strip" else decoders.Metaspace()
    source = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    return ScriptedModel(
        source, "<s>{% for m in messages %}{{ m.content }}{% endfor %}", context=256
    )


def truncate(model, prompt, most, max_tokens=16):
    params, request_options = (
        SamplingParams(max_tokens=max_tokens),
        RequestOptions(truncate_prompt_tokens=most),
    )
    return model.input_processor.completion([prompt], params, request_options).prompts[0].token_ids


@pytest.mark.parametrize("max_tokens", [0, 16, 255, 1000, None])
def test_a_prompt_that_fits_is_never_cut(llama_2, max_tokens):
    for length in (5, 250, 256 if max_tokens == 0 else 255):
        assert truncate(llama_2, TokenizedPrompt([3] * length), -1, max_tokens) == [3] * length


@pytest.mark.parametrize(("max_tokens", "length"), [(0, 256), (None, 255), (16, 240), (1000, 128)])
def test_a_prompt_that_does_not_fit_leaves_up_to_half_the_context(llama_2, max_tokens, length):
    token_ids = truncate(llama_2, "Yes " * 300 + "no", -1, max_tokens)
    assert token_ids == [1, *[3] * (length - 2), 4]


def test_a_cut_keeps_bos(llama_2, qwen):
    assert truncate(llama_2, "Yes Yes no no", 3) == [1, 4, 4]
    assert truncate(llama_2, TokenizedPrompt([3, 3, 4]), 2) == [3, 4]
    assert truncate(qwen, "<start>abc", 2) == qwen.ids("<start>c")  # as a template writes it
    with pytest.raises(InvalidRequestError, match="no tokens"):
        truncate(llama_2, "Yes", 0)


@pytest.mark.parametrize("length", [300, 300_000])
def test_the_prompt_that_is_too_long_among_several_is_named(llama_2, length):
    with pytest.raises(InvalidRequestError, match=r"maximum context length.*in prompt\[2\]"):
        llama_2.input_processor.completion(
            ["a", "b", "c" * length, "d"], SamplingParams(), RequestOptions()
        )


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_stop_strings_apply_to_the_answer(qwen, tools):
    reply = qwen.reply(f"{THOUGHT}Yes", stop=["\n\n"], tools=tools)
    assert (reply.reasoning, reply.text, reply.stop_reason) == ("One.\n\nTwo.", "Yes", None)
    reply = qwen.reply(f"{THOUGHT}Yes\n\n\n\nNo", stop=["\n\n", "think"], tools=tools)
    assert (reply.text, reply.stop_reason) == ("Yes", "\n\n")
    assert reply.token_ids == qwen.ids(f"{THOUGHT}Yes\n\n")


@pytest.mark.parametrize("keep", [False, True])
def test_stop_tokens_apply_to_the_answer(qwen, keep):
    (newline,) = qwen.ids("\n")
    fields = {"stop_token_ids": [newline], "include_stop_str_in_output": keep}
    reply = qwen.reply(f"{THOUGHT}Yes\nNo", **fields)
    assert (reply.reasoning, reply.text) == ("One.\n\nTwo.", "Yes" + "\n" * keep)
    assert (reply.stop_reason, reply.token_ids) == (newline, qwen.ids(f"{THOUGHT}Yes\n"))
    early = qwen.reply("a\nb\nc", min_tokens=2, **fields)
    assert early.text == "a\nb" + "\n" * keep


def test_stops_do_not_cut_a_call(qwen):
    for stops in ({"stop": [".", "\n"]}, {"stop_token_ids": qwen.ids(".\n")}):
        reply = qwen.reply(f"{THOUGHT}{F}\n{G}", tools=TOOLS, **stops)
        assert (calls_of(reply), reply.finish_reason) == ([CALL_F, CALL_G], "tool_calls")


def test_a_stop_that_names_a_marker_applies_anywhere(qwen):
    for stops in ({"stop": "</think>"}, {"stop_token_ids": qwen.ids("</think>")}):
        reply = qwen.reply(f"{THOUGHT}Yes", **stops)
        assert (reply.reasoning, reply.text, reply.finish_reason) == ("One.\n\nTwo.", "", "stop")
    reply = qwen.reply(f"{F}\n{G}", tools=TOOLS, stop="</tool_call>")
    assert (calls_of(reply), reply.finish_reason) == ([CALL_F], "tool_calls")


@pytest.mark.parametrize(
    ("script", "stops", "text", "stop"),
    [
        ("Yes<start>user", ["<start>"], "Yes", "<start>"),
        ("Yes<¦start>user", ["<start>"], "Yes", "<start>"),
        ("a\n<start>bot\n<start>user\nb", ["\n<start>user"], "a\nbot", "\n<start>user"),
        ("a<pad><start>b", ["<pad><start>"], "a", "<pad><start>"),
        ("Yes.", [".<end>"], "Yes", ".<end>"),
        ("<think>Hm<start>user", ["<start>"], "", "<start>"),
        ("xa<start>b", ["<start>user", "ab"], "x", "ab"),
        ("a<start>b", ["<start>user", "start", "<"], "ab", None),
    ],
)
def test_stop_strings_see_the_special_tokens_that_they_name(qwen, script, stops, text, stop):
    reply = qwen.reply(script, stop=stops)
    assert (reply.text, reply.stop_reason) == (text, stop)
    if text and stop:
        assert qwen.reply(script, stop=stops, include_stop_str_in_output=True).text == text + stop


def test_a_stop_string_counts_only_where_the_grammar_may_end(qwen):
    request_state = qwen.chat(stop=".", structured_outputs={"regex": r"a\.b.*"})
    request_state.start(count())
    deltas = []
    for position, token_id in enumerate(qwen.ids("a.bc.")):
        update = RequestUpdate(0, [token_id], is_mid_grammar=position < 3)
        deltas.append(request_state.accept(update))
    assert (joined(deltas).text, deltas[-1].stop_reason) == ("a.bc", ".")


def count_lines_run(work):
    """Counts the Python lines that `work` runs, a cost that does not depend on the machine."""
    lines, previous = count(), sys.gettrace()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return next(lines)


def test_stop_strings_that_nearly_match_cost_little(qwen):
    def work(stops, script, n):
        request_state, token_ids = qwen.chat(stop=stops, n=n), qwen.ids(script)
        return count_lines_run(lambda: qwen.run_script(request_state, token_ids))

    stops = ["a" * 480 + "b" * extra + "c" for extra in range(32)]
    script = ("a" * 200 + "x") * 2
    assert work(stops, script, n=1) < 3 * work(["z"], script, n=1)
    stops = ["a" * extra + "b" + "a" * 480 for extra in range(1, 33)]
    assert work(stops, script, n=1) < 3 * work(["z"], script, n=1)
    assert work(stops, "a", n=128) < 2 * work(["z"], "a", n=128)


@pytest.mark.parametrize(
    ("script", "reasoning", "text", "calls"),
    [
        (f"<think>Hm.\n{F}\n</think>\n\n", "Hm.", "", [CALL_F]),
        (f"<think>Hm.\n{F}", "Hm.", "", [CALL_F]),
        (f"<think>Hm. {F}\n{G} So.</think>Wait.", "Hm. So.", "Wait.", [CALL_F, CALL_G]),
        (f"<think>Hm.\n{F}</think>{F}", f"Hm.\n{F}", "", [CALL_F]),
    ],
)
def test_a_whole_call_before_the_end_of_reasoning_counts_once(qwen, script, reasoning, text, calls):
    reply = qwen.reply(script, tools=TOOLS)
    assert (reply.reasoning, reply.text, calls_of(reply)) == (reasoning, text, calls)
    assert [call.index for call in reply.tool_calls] == list(range(len(calls)))
    assert reply.finish_reason == "tool_calls"
    assert calls_of(qwen.reply(script, tools=TOOLS, parallel_tool_calls=False)) == calls[:1]


@pytest.mark.parametrize(
    "thought",
    [
        "Use <tool_call> tags.",
        '<tool_call>{"name": "f", "arguments": {...}}</tool_call> is the form.',
        '<tool_call>{"name": "f", "arguments": {"a": "',
        G.replace('"g"', '"unknown"'),
        G.replace("<", "<¦"),
    ],
)
def test_talk_of_a_call_stays_reasoning(qwen, thought):
    reply = qwen.reply(f"<think>{thought}</think>No.", tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.tool_calls) == (thought.replace("¦", ""), "No.", [])


def test_a_call_inside_reasoning_cannot_escape_a_grammar(tiny_llama):
    model = ScriptedModel(
        transformers.AutoTokenizer.from_pretrained(tiny_llama)
    )  # markers are text
    assert calls_of(model.reply(f"<think>{G}", tools=TOOLS)) == [CALL_G]
    assert calls_of(model.reply(f"<think>{G}", tools=TOOLS, tool_choice=named("f"))) == []


def test_only_the_real_token_is_a_marker(qwen):
    reply = qwen.reply("<think>Say <¦/think> now.</think>Yes")
    assert (reply.reasoning, reply.text) == ("Say </think> now.", "Yes")
    assert qwen.reply("<¦think> opens it.").text == "<think> opens it."
    reply = qwen.reply("Like " + G.replace("<", "<¦"), tools=TOOLS)
    assert (reply.text, reply.tool_calls) == (f"Like {G}", [])
    assert calls_of(qwen.reply(G.replace("</", "<¦/"), tools=TOOLS)) == [CALL_G]


def test_continued_reasoning_keeps_its_first_space(qwen):
    messages = [*HI, {"role": "assistant", "content": "<think>I"}]
    reply = qwen.reply(" see.</think>Yes", messages=messages, **CONTINUED)
    assert (reply.reasoning, reply.text) == (" see.", "Yes")


def rendered(model, script, **fields):
    """Returns the choices of a whole reply, and the chunks of the same reply streamed."""

    def start(stream):
        body = ChatCompletionRequest(model="m", messages=HI, logprobs=True, stream=stream)
        request_state = model.chat(logprobs=0, **fields)
        return ChatReply(body, request_state), model.run_script(request_state, script)

    reply, choices = start(stream=False)
    whole = reply.whole(list(map(joined, choices)))["choices"]
    reply, choices = start(stream=True)
    chunks = [c for deltas in reversed(choices) for d in deltas for c in reply.events(d)]
    return whole, chunks


def scored_bytes(model, script, **fields):
    whole, chunks = rendered(model, script, **fields)
    entries = whole[0]["logprobs"]["content"]
    assert [e for chunk in chunks for e in chunk["choices"][0]["logprobs"]["content"]] == entries
    return b"".join(bytes(entry["bytes"]) for entry in entries), whole[0]["message"]["content"]


@pytest.mark.parametrize(
    ("script", "fields", "content"),
    [
        (f"{THOUGHT}Yes", {}, "Yes"),
        (f"{THOUGHT}é<pad> 😀 ", {"tools": TOOLS}, "é 😀 "),
        (f"{THOUGHT}So.\n\n{F}\nDone.", {"tools": TOOLS}, "So.Done."),
        ("aENbENDc", {"stop": "END"}, "aENb"),
        (F, {"tools": TOOLS}, None),
    ],
)
def test_a_chats_logprobs_are_those_of_its_content(qwen, script, fields, content):
    assert scored_bytes(qwen, script, **fields) == ((content or "").encode(), content)


FRAGMENTS = ["<think>", "</think>", "<¦/think>", "<tool_call>", "<start>", F, *"ab\n é😀"]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    script=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    stops=st.lists(st.sampled_from(["ab", "\n\n", " ", "é", "<start>", "a<start>b"]), max_size=3),
    tools=st.sampled_from([None, TOOLS]),
    keep=st.booleans(),
)
def test_any_reply_streams_as_it_is_whole_and_its_logprobs_spell_it(
    qwen, script, stops, tools, keep
):
    fields = {"stop": stops, "tools": tools, "include_stop_str_in_output": keep}
    reply = qwen.reply(script, logprobs=0, **fields)
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids
    if not keep:
        spelled = [qwen.tokenizer.token_bytes(entry.token_id) for entry in reply.text_logprobs]
        assert b"".join(spelled) == reply.text.encode()


def test_each_choice_opens_with_a_chunk_that_has_only_its_role(qwen):
    whole, chunks = rendered(qwen, "Yes", n=3)  # the last choice speaks first
    for index, chunk in enumerate(chunks[:3]):
        (choice,) = chunk["choices"]
        assert (choice["index"], choice["delta"]) == (index, {"role": "assistant", "content": ""})
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    for choice, expected in zip(state.get_final_completion().choices, whole, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", "Yes")
        assert choice.logprobs.model_dump()["content"] == expected["logprobs"]["content"]


@pytest.mark.parametrize("token_ids", [[3, 4], [5, 3], [1, 3], [6, 3]])
def test_a_chats_reply_starts_as_the_tokenizer_decodes_it(llama_2, token_ids):
    expected = llama_2.tokenizer.source.decode(token_ids, skip_special_tokens=True)
    assert llama_2.reply(token_ids).text == expected


def test_a_first_space_stays_where_it_is_part_of_the_text(llama_2, qwen):
    messages = [*HI, {"role": "assistant", "content": "a"}]
    assert llama_2.reply([3], messages=messages, **CONTINUED).text == " Yes"
    assert llama_2.reply([3], structured_outputs={"choice": [" Yes"]}).text == " Yes"
    completion = llama_2.input_processor.completion(["a"], SamplingParams(), RequestOptions())
    assert joined(llama_2.run_script(completion, [3])[0]).text == " Yes"
    assert qwen.reply(" Yes").text == " Yes"


def test_mistrals_thought_is_split_from_its_answer(mistral):
    reply = mistral.reply("[THINK]Say [¦/THINK].[/THINK]Yes")
    assert (reply.reasoning, reply.text) == ("Say [/THINK].", "Yes")
    reply = mistral.reply("[THINK]Hm.[TOOL_CALLS]g[ARGS]{}[/THINK]", tools=TOOLS)
    assert (reply.reasoning, calls_of(reply)) == ("Hm.", [CALL_G])


def test_mistrals_call_id_is_split_from_the_name(mistral):
    ids = ["abcDEF123", "abcDEF123", "short", "earlier00"]
    script = "".join(f"[TOOL_CALLS]g[CALL_ID]{call_id}[ARGS]{{}}" for call_id in ids)
    call = {"id": "earlier00", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, *HI]
    reply = mistral.reply(script, tools=TOOLS, messages=messages)
    assert (calls_of(reply), reply.text) == ([CALL_G] * 4, "")
    kept, *made = (call.id for call in reply.tool_calls)
    assert kept == "abcDEF123"
    assert [len(call_id) for call_id in set(made) - set(ids) if call_id.isalnum()] == [9] * 3
