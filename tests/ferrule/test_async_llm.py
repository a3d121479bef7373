"""Tests the streams of `AsyncLLM`, all on one engine process."""

import asyncio
import json
from contextlib import aclosing

import psutil
import pytest

from ferrule import LLM, AsyncLLM, FerruleError, SamplingParams
from ferrule.core.errors import InvalidRequestError
from ferrule.sampling_params import RequestOutputKind
from tests.support.engines import greedy
from tests.support.scripted_chat import TOOLS, named, save_chat_model
from tests.support.servers import has_exited

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

OPTIONS = {"device": "portable", "max_num_seqs": 4}
ENDLESS = greedy(2**17)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=2**18)


@pytest.fixture(scope="module")
async def running():
    """Maps the shared `AsyncLLM`, if one is running, to its engine process."""
    running = {}
    yield running
    for llm in running:
        await llm.close()


@pytest.fixture
def llm(running, model):
    """The shared `AsyncLLM`. A test that closes it takes it out of `running`."""
    if not running:
        others = set(psutil.Process().children())
        llm = AsyncLLM(model, **OPTIONS)
        (running[llm],) = set(psutil.Process().children()) - others
    return next(iter(running))


async def collect(stream):
    return [output async for output in stream]


async def test_a_thinking_budget_reaches_the_engines_process(llm):
    params = SamplingParams(max_tokens=6, thinking_token_budget=0)
    messages = [{"role": "user", "content": "Hi"}]
    outputs = await collect(llm.chat(messages, params, reasoning_effort="high"))
    token_ids = [token_id for output in outputs for token_id in output.outputs[0].token_ids]
    assert llm.get_tokenizer().decode(token_ids[:2]) == "\n</think>"


async def test_concurrent_streams_join_to_what_llm_returns(llm, model):
    prompts = ["Hello", "né 😀", {"prompt_token_ids": [5, 6]}]
    params = SamplingParams(n=2, seed=1, max_tokens=20, stop="a", logprobs=0)
    streams = await asyncio.gather(*(collect(llm.generate(p, params)) for p in prompts))
    with LLM(model, **OPTIONS) as offline:
        expected = offline.generate(prompts, params, use_tqdm=False)
    for stream, whole in zip(streams, expected, strict=True):
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
        for sample in whole.outputs:
            parts = [part for o in stream for part in o.outputs if part.index == sample.index]
            assert "".join(part.text for part in parts) == sample.text
            assert [i for part in parts for i in part.token_ids] == sample.token_ids
            assert parts[-1].finish_reason == sample.finish_reason
            total = sum(part.cumulative_logprob for part in parts)
            assert total == pytest.approx(sample.cumulative_logprob, abs=1e-3)


async def test_a_chat_streams_a_call(llm):
    stream = llm.chat(
        [{"role": "user", "content": "Hi"}],
        SamplingParams(max_tokens=None, seed=0),
        tools=TOOLS,
        tool_choice=named("weather"),
        chat_template_kwargs={"reasoning_effort": "none"},
    )
    pieces = [call for output in await collect(stream) for call in output.outputs[0].tool_calls]
    assert [piece.name for piece in pieces] == ["weather"] + [None] * (len(pieces) - 1)
    assert json.loads("".join(piece.arguments for piece in pieces)).keys() == {"city", "days"}


async def test_closing_or_cancelling_a_stream_aborts_it(llm):
    async with aclosing(llm.generate("Hi", ENDLESS)) as stream:
        await anext(stream)
        reading = asyncio.create_task(collect(llm.generate("Hi", ENDLESS)))
        while (await llm.stats()).num_running < 2:
            await asyncio.sleep(0.01)
        reading.cancel()
        await asyncio.wait([reading])
    stats = await llm.stats()
    assert (stats.num_running, stats.num_blocks_held) == (0, 0)


async def test_a_refusal_is_raised_by_the_stream(llm):
    for prompt, form in [("", None), ("Hi", {"regex": "("})]:
        with pytest.raises(InvalidRequestError):
            await collect(llm.generate(prompt, SamplingParams(structured_outputs=form)))


async def test_the_prefix_cache_can_be_reset(llm):
    async def cached():
        (output,) = await collect(llm.generate("again " * 10, greedy(1)))
        return output.num_cached_tokens > 0

    assert [await cached(), await cached()] == [False, True]
    await llm.reset_prefix_cache()
    assert not await cached()


async def test_a_cache_salt_keeps_tenants_apart(llm):
    async def cached(stream):
        return (await collect(stream))[0].num_cached_tokens > 0

    text = "salted " * 10
    prompts = [{"prompt": text, "cache_salt": salt} for salt in "aba"]
    assert [await cached(llm.generate(p, greedy(1))) for p in prompts] == [False, False, True]
    messages = [{"role": "user", "content": text}]
    found = [await cached(llm.chat(messages, greedy(1), cache_salt=salt)) for salt in "aba"]
    assert found == [False, False, True]


async def test_a_request_keeps_what_it_was_submitted_with(llm):
    params = SamplingParams(max_tokens=3, logit_bias={3: 100})
    messages = [{"role": "user", "content": "Hi"}]
    stream = llm.chat(messages, params)
    params.max_tokens, messages[0]["content"] = 1, "Changed"
    params.logit_bias.clear()
    outputs = await collect(stream)
    assert "".join(output.outputs[0].text for output in outputs) == "!!!"
    assert "Changed" not in outputs[0].prompt


async def test_a_call_in_vllms_form_streams_everything_so_far(llm):
    params = SamplingParams(n=2, max_tokens=3, logit_bias={3: 100}, logprobs=0, prompt_logprobs=0)
    outputs = await collect(llm.generate("Hi", params, request_id="mine"))
    assert [sum(len(sample.text) for sample in o.outputs) for o in outputs] == [1, 2, 3, 4, 5, 6]
    params.output_kind = RequestOutputKind.FINAL_ONLY
    for last in (outputs[-1], *await collect(llm.generate("Hi", params, "mine"))):
        assert (last.request_id, last.finished, len(last.prompt_logprobs)) == ("mine", True, 2)
        assert [(s.text, len(s.logprobs)) for s in last.outputs] == [("!!!", 3)] * 2
    params.output_kind = RequestOutputKind.DELTA
    outputs = await collect(llm.generate("Hi", params, "mine"))
    assert [output.outputs[0].text for output in outputs] == ["!"] * 6


async def test_another_event_loop_is_refused(llm):
    await llm.stats()
    with pytest.raises(FerruleError, match="event loop"):
        await asyncio.to_thread(asyncio.run, llm.stats())


async def test_closing_fails_open_streams_and_ends_the_engine(llm, running):
    process = running.pop(llm)
    async with llm:
        stream = llm.generate("Hi", ENDLESS)
        await anext(stream)
    assert has_exited(process)
    for late in (stream, llm.generate("Hi")):
        with pytest.raises(FerruleError, match="closed"):
            await collect(late)
