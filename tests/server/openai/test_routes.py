"""The `openai` client against a real server process."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

import ferrule
from tests.support.engines import Reference
from tests.support.servers import ENDLESS, error_of, wait_until

# The client marks /v1/completions as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

HELLO = [{"role": "user", "content": "Hello"}]
# The tiny model's tokens from 3 to 96 are the printable ASCII characters.
ASCII_ONLY = {str(token_id): -100 for token_id in (0, 1, 2, *range(97, 259))}


@pytest.fixture(scope="module")
def reference(endless_llama):
    return Reference(endless_llama)


def complete(server, prompt="Hello", *, extra=None, **fields):
    fields = {"model": "tiny", "temperature": 0, "max_tokens": 12} | fields
    extra = {"return_token_ids": True} | (extra or {})
    return server.client.completions.create(prompt=prompt, extra_body=extra, **fields)


def chat(server, messages=HELLO, *, extra=None, **fields):
    fields = {"model": "tiny", "temperature": 0, "max_tokens": 12} | fields
    extra = {"return_token_ids": True} | (extra or {})
    return server.client.chat.completions.create(messages=messages, extra_body=extra, **fields)


def test_models_are_listed_under_every_name(server):
    models = server.client.models
    assert [(m.id, m.max_model_len) for m in models.list()] == [
        ("tiny", 2**18),
        ("org/alias", 2**18),
    ]
    assert (
        models.retrieve("org/alias").id == complete(server, model="org/alias").model == "org/alias"
    )
    with pytest.raises(openai.NotFoundError) as caught:
        complete(server, model="other")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_a_greedy_completion_is_that_of_transformers(server, reference, byte_tokenizer):
    reply = complete(server, "Hello")
    (choice,) = reply.choices
    assert choice.prompt_token_ids == byte_tokenizer.encode("Hello").token_ids
    expected = reference.logprobs(choice.prompt_token_ids + choice.token_ids[:-1])[4:].argmax(-1)
    assert choice.token_ids == expected.tolist()
    assert byte_tokenizer.source.decode(choice.token_ids).removesuffix("\ufffd") == choice.text
    assert (reply.object, choice.finish_reason, choice.logprobs) == (
        "text_completion",
        "length",
        None,
    )
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 12, 17)


def test_choices_go_by_prompt_then_sample_even_past_max_num_seqs(server, byte_tokenizer):
    sampled = {"temperature": 1, "seed": 7, "n": 5, "logit_bias": ASCII_ONLY}
    batch = complete(server, ["ab", "cde"], **sampled)
    assert [choice.index for choice in batch.choices] == list(range(10))
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (5, 120)
    texts = [choice.text for choice in batch.choices]
    assert len(set(texts)) == 10
    as_ids = complete(server, [byte_tokenizer.encode("cde").token_ids], **sampled)
    assert [choice.text for choice in as_ids.choices] == texts[5:]
    assert complete(server, "ab", **sampled | {"seed": 8}).choices[0].text != texts[0]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"echo": True, "logprobs": 2},
        {"echo": True, "logprobs": 0, "max_tokens": 0},
        {"stop": ["a", "bc", "\ufffd\ufffd"], "logprobs": 1},
    ],
)
def test_a_completions_chunks_join_to_the_whole(server, fields):
    fields = {"temperature": 1, "seed": 1, "n": 2, "max_tokens": 40} | fields
    whole = complete(server, ["né", "😀"], **fields)
    *chunks, last = complete(
        server, ["né", "😀"], stream=True, stream_options={"include_usage": True}, **fields
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [i for part in parts for i in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        assert parts[-1].finish_reason
        for name in ("tokens", "text_offset") if choice.logprobs else ():
            joined = [item for part in parts for item in getattr(part.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)


def test_a_chats_chunks_join_to_the_whole(server):
    fields = {"temperature": 1, "seed": 2, "n": 2, "logprobs": True, "max_tokens": 40}
    whole = chat(server, **fields)
    chunks = list(chat(server, stream=True, **fields))
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content for part in parts) == choice.message.content
        streamed = [entry.bytes for part in parts for entry in part.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]


def test_the_clients_stream_helper_gathers_the_whole_reply(server):
    fields = {"model": "tiny", "messages": HELLO, "seed": 2, "n": 6, "max_tokens": 5}
    fields |= {"logprobs": True, "logit_bias": ASCII_ONLY}
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for choice in (*streamed.choices, *server.client.chat.completions.create(**fields).choices):
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
        assert choice.message.content == streamed.choices[choice.index].message.content


def test_a_stream_is_one_event_a_line_and_ends_with_done(server):
    separators = "\x85\u2028\u2029\r\n"
    body = {"prompt": separators, "echo": True, "max_tokens": 0, "stream": True}
    response = server.http.post("/v1/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    event, done = filter(None, response.text.splitlines())
    assert json.loads(event.removeprefix("data: "))["choices"][0]["text"] == separators
    assert done == "data: [DONE]"


def test_a_stop_string_across_tokens_ends_the_request(server):
    free = complete(server, logit_bias=ASCII_ONLY).choices[0].text
    stop = free[4:7]
    before = free[: free.index(stop)]
    endless = {"logit_bias": ASCII_ONLY, "max_tokens": 2**17, "stop": stop}
    reply = complete(server, **endless)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (before, "stop", stop)
    assert reply.usage.completion_tokens == len(before + stop)
    kept = complete(server, extra={"include_stop_str_in_output": True}, **endless)
    assert kept.choices[0].text == before + stop


def test_a_stop_string_does_not_break_a_format(server):
    extra = {"structured_outputs": {"regex": r"a\.b(\.c)*"}}
    (choice,) = complete(server, stop=".", logit_bias={2: -100}, extra=extra).choices
    assert (choice.text, choice.stop_reason) == ("a.b", ".")


@pytest.mark.parametrize("stop_id", [0, 70])
def test_a_stop_token_is_left_out_of_the_text_and_counted(server, stop_id):
    extra = {"stop_token_ids": [stop_id], "skip_special_tokens": False}
    reply = complete(server, logit_bias={stop_id: 100}, extra=extra)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", stop_id)
    assert reply.usage.completion_tokens == 1


def test_the_end_token_yields_to_ignore_eos_and_min_tokens(server):
    def length(**extra):
        return complete(server, logit_bias={2: 100}, extra=extra).usage.completion_tokens

    assert (length(), length(min_tokens=3), length(ignore_eos=True)) == (1, 4, 12)


@pytest.mark.parametrize(
    "setting",
    [
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.1},
        {"temperature": 5, "seed": 0},
    ],
)
def test_a_sampling_field_changes_the_output(server, setting):
    assert complete(server, extra=setting).choices[0].text != complete(server).choices[0].text


@pytest.mark.parametrize(
    "setting", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]
)
def test_settings_that_amount_to_greedy(server, setting):
    reply = complete(server, temperature=1, logprobs=3, extra=setting)
    assert reply.choices[0].token_ids == complete(server).choices[0].token_ids
    for top in reply.choices[0].logprobs.top_logprobs:  # taken before the filters
        assert len(top) == 3
        assert all(-30 < logprob < 0 for logprob in top.values())


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_an_evaluation_harness_expects(server, reference, max_tokens):
    prompt = list(range(60, 100))
    prompt += [int(reference.logprobs(prompt)[-1].argmax())]
    expected = reference.logprobs(prompt)
    for _ in range(2):  # the second finds its prefix cached
        (choice,) = complete(server, prompt, echo=True, logprobs=1, max_tokens=max_tokens).choices
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert len(scores) == len(tops) == len(choice.logprobs.tokens) == len(prompt) + max_tokens
        assert scores[0] is tops[0] is None
        for at, token_id in enumerate(prompt[1:], 1):
            assert scores[at] == pytest.approx(float(expected[at - 1, token_id]), abs=1e-3)
            is_greedy = token_id == expected[at - 1].argmax()
            assert (scores[at] == max(tops[at].values())) == is_greedy


def test_text_offsets_locate_each_token_in_the_echoed_text(server):
    (choice,) = complete(server, "a<end>b", echo=True, logprobs=0, logit_bias=ASCII_ONLY).choices
    assert choice.text.startswith("a<end>b")
    for token, start in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text[start : start + len(token)] == token


def test_chat_logprobs_are_those_of_transformers(server, reference, byte_tokenizer):
    reply = chat(server, logprobs=True, top_logprobs=3, extra={"prompt_logprobs": 1})
    prompt, (choice,) = reply.prompt_token_ids, reply.choices
    assert prompt == byte_tokenizer.source.apply_chat_template(
        HELLO, add_generation_prompt=True, return_dict=False
    )
    expected = reference.logprobs(prompt + choice.token_ids[:-1])
    for row, entry in zip(expected[len(prompt) - 1 :], choice.logprobs.content, strict=True):
        top = row.topk(3)
        assert [t.logprob for t in entry.top_logprobs] == pytest.approx(
            top.values.tolist(), abs=1e-3
        )
        assert bytes(entry.bytes) == byte_tokenizer.token_bytes(int(top.indices[0]))
    assert reply.prompt_logprobs[0] is None
    for row, token_id, entry in zip(expected, prompt[1:], reply.prompt_logprobs[1:], strict=False):
        assert entry[str(token_id)]["logprob"] == pytest.approx(float(row[token_id]), abs=1e-3)
        assert entry[str(int(row.argmax()))]["rank"] == 1


def test_nulls_neutral_values_and_other_spellings_change_nothing(server):
    plain = chat(server, [{"role": "system", "content": "Hi"}], max_tokens=3)
    nulls = dict.fromkeys(["stop", "n", "seed", "top_p", "logprobs", "stream", "stream_options"])
    spelled = chat(
        server,
        [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}],
        max_completion_tokens=3,
        response_format={"type": "text"},
        tools=[],
        user="someone",
        extra=nulls | {"audio": None},
    )
    assert (spelled.prompt_token_ids, spelled.choices) == (plain.prompt_token_ids, plain.choices)
    assert spelled.usage.completion_tokens == 3


def test_a_final_message_can_be_continued(server, byte_tokenizer):
    extra = {"add_generation_prompt": False, "continue_final_message": True}
    reply = chat(server, [*HELLO, {"role": "assistant", "content": "Well"}], extra=extra)
    assert byte_tokenizer.source.decode(reply.prompt_token_ids).endswith("assistant\nWell")


def test_usage_counts_cached_tokens(server):
    first, second = (complete(server, "cached " * 10).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 0 < second.prompt_tokens_details.cached_tokens < 70


def test_concurrent_clients_each_get_their_own_stream(server):
    def streamed(token_id):
        chunks = complete(server, logit_bias={token_id: 100}, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(16) as clients:
        texts = list(clients.map(streamed, range(3, 35)))
    assert texts == [chr(ord("!") + offset) * 12 for offset in range(32)]


def test_only_requests_with_the_same_salt_share_a_prefix(server):
    def cached(salt):
        usage = complete(server, "salted " * 10, extra={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens > 0

    salts = ["a", "b", None, "a", None]
    assert list(map(cached, salts)) == [False, False, False, True, True]
    assert server.http.post("/reset_prefix_cache").json() == {"success": True}
    assert not cached("a")


def test_a_long_prompt_can_be_cut_to_its_last_tokens(server):
    (choice,) = complete(server, "abcdef", echo=True, extra={"truncate_prompt_tokens": 2}).choices
    assert choice == complete(server, "ef", echo=True).choices[0]
    room = {"max_tokens": 2**19, "stop": "!", "logit_bias": {3: 100}}
    reply = complete(server, "abcdef", extra={"truncate_prompt_tokens": -1}, **room)
    assert reply.usage.prompt_tokens == 6


def test_a_chat_echoes_the_message_that_it_continues(server):
    extra = {"add_generation_prompt": False, "continue_final_message": True}
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    plain, echoed = (chat(server, messages, extra=extra | {"echo": e}) for e in (False, True))
    assert echoed.choices[0].message.content == "Well" + plain.choices[0].message.content


def test_an_urgent_request_is_answered_while_endless_ones_hold_every_slot(server):
    before = server.metrics()["ferrule:num_preemptions_total"]
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(server.send_unread(ENDLESS))
        wait_until(lambda: server.occupancy() == (4, 1))
        urgent = complete(server, extra={"priority": -1, "ignore_eos": True})
        assert urgent.usage.completion_tokens == 12
        wait_until(lambda: server.occupancy() == (4, 1))
        assert server.metrics()["ferrule:num_preemptions_total"] == before + 1


def test_tokenize_and_detokenize(server, byte_tokenizer):
    post = server.http.post
    token_ids = byte_tokenizer.encode("a é<end>").token_ids
    assert post("/tokenize", json={"prompt": "a é<end>", "return_token_strs": True}).json() == {
        "count": 5,
        "max_model_len": 2**18,
        "tokens": token_ids,
        "token_strs": ["a", "Ġ", "Ã", "©", "<end>"],
    }
    assert post("/detokenize", json={"tokens": token_ids}).json() == {"prompt": "a é<end>"}
    rendered = post("/tokenize", json={"model": "tiny", "messages": HELLO}).json()
    assert rendered["tokens"] == chat(server).prompt_token_ids
    assert error_of(post("/tokenize", json={}))["param"] == "prompt"
    assert error_of(post("/detokenize", json={"tokens": [259]}))["param"] == "tokens"


def test_version_and_health(server):
    assert server.http.get("/version").json() == {"version": ferrule.__version__}
    assert server.http.get("/health").json() == {"status": "ok"}


def test_metrics_count_what_was_served(server):
    before = server.metrics()
    complete(server, "metrics " * 5, n=2, max_tokens=6, extra={"ignore_eos": True})
    with server.send_unread(ENDLESS | {"n": 5}):
        wait_until(lambda: server.metrics()["ferrule:num_requests_waiting"] == 1)
        busy = server.metrics()
    server.wait_until_idle()
    after = server.metrics()
    assert (busy["ferrule:num_requests_running"], after["ferrule:num_requests_running"]) == (4, 0)
    assert 1 > busy["ferrule:kv_cache_usage_perc"] > after["ferrule:kv_cache_usage_perc"] == 0

    def grew(name):
        return after[f"ferrule:{name}"] - before[f"ferrule:{name}"]

    assert grew("requests_ended_total completed") == grew("requests_ended_total aborted") == 1
    assert grew("request_success_total length") == grew("e2e_request_latency_seconds_count") == 2
    assert grew("time_to_first_token_seconds_count") == 6
    assert grew("inter_token_latency_seconds_count") == grew("generation_tokens_total") - 6
    assert grew("prompt_tokens_total") == grew("prefix_cache_queries_total") == 2 * 40 + 4 * 2
    assert 0 < grew("prefix_cache_hits_total") < 40
    assert grew("graph_replays_total") + grew("graph_misses_total") >= 6
    assert grew("num_preemptions_total") == 0
