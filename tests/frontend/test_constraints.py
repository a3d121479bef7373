"""Grammars without a server: what they allow, and that a bad one harms only its own request."""

import json
import sys
import time
import weakref
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count
from random import Random

import jsonschema
import numpy as np
import psutil
import pytest
import transformers

from ferrule import SamplingParams
from ferrule.core.errors import InvalidRequestError, RequestFailedError
from ferrule.core.gc_control import gc_paused
from ferrule.core.request import Request, RequestLimits, RequestUpdate
from ferrule.frontend.chat.parser_config import (
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_THINK_TAGS,
    NEWER_MISTRAL,
    THINK_TAGS,
    ParserConfig,
)
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.delta import Delta
from ferrule.frontend.input_processor import InputProcessor, ProcessorConfig
from ferrule.frontend.params import RequestOptions, StructuredOutputsParams
from ferrule.frontend.structured_output.compiler import GrammarCompiler
from ferrule.frontend.structured_output.definition import GrammarWriter
from ferrule.frontend.structured_output.matcher import GrammarError, Matcher, Vocabulary
from ferrule.frontend.structured_output.translate import translate
from ferrule.frontend.tokenizer import Tokenizer
from tests.core.harness import prompt_of
from tests.support.device_free import ShiftingConstraint, start_device_free
from tests.support.scripted_chat import TEMPLATE, TOOLS, VOCAB_SIZE, WEATHER, add_markers, named

END = 2


class Walker:
    """Plays a model that picks any token that the grammar allows."""

    def __init__(self, source, calls=None, think_tags=THINK_TAGS):
        self.tokenizer = Tokenizer(source, TEMPLATE)
        self.vocabulary = Vocabulary(source.backend_tokenizer.to_str(), len(source), 272, (END,))
        text = ProcessorConfig(self.tokenizer, ParserConfig(calls, True, think_tags), {})
        self._input_processor = InputProcessor(text, RequestLimits(VOCAB_SIZE, 4096, 5))
        self._loaded = self.vocabulary.load()

    def start(self, form=None, effort=None, **chat):
        messages = [{"role": "user", "content": "Hi"}]
        chat = ChatRequest(
            messages=messages, chat_template_kwargs={"reasoning_effort": effort}, **chat
        )
        request_state = self._input_processor.chat(
            chat, SamplingParams(structured_outputs=form), RequestOptions()
        )
        request_state.start(count())
        return request_state, self.compile(request_state.grammar)

    def compile(self, grammar, model_size=VOCAB_SIZE):
        """In this process, as the trial's would."""
        build = partial(Matcher.compile, self._loaded, model_size=model_size)
        return build(translate(grammar.source, build)[0])

    def reply(self, seed, wanted="", **request):
        """It writes `wanted` for as long as it may, and then prefers tokens that end something."""
        (request_state, matcher), whole, random = self.start(**request), Delta(0), Random(seed)
        pieces = [wanted] if isinstance(wanted, str) else wanted
        script = [token_id for each in pieces for token_id in self.tokenizer.encode(each).token_ids]
        while whole.finish_reason is None:
            bits = np.unpackbits(np.frombuffer(matcher.allowed_tokens(), "u1"), bitorder="little")
            allowed = bits.nonzero()[0].tolist()
            weights = [100 if token_id == END or token_id > 258 else 1 for token_id in allowed]
            script = script if script and script[0] in allowed else []
            token_id = script.pop(0) if script else random.choices(allowed, weights)[0]
            matcher.advance(token_id)
            reason = "stop" if token_id == END else None
            whole.extend(request_state.accept(RequestUpdate(0, [token_id], reason)))
            assert len(whole.token_ids) < 4000
        return whole


@pytest.fixture(scope="module")
def walker_for(tiny_llama):
    def make(calls=None, *, has_marker_tokens=True):
        source = transformers.AutoTokenizer.from_pretrained(tiny_llama)
        return Walker(add_markers(source) if has_marker_tokens else source, calls)

    return make


def check_calls(reply):
    for call in reply.tool_calls:
        schema = {"weather": WEATHER, "time": {"const": {}}}[call.name]
        jsonschema.validate(json.loads(call.arguments), schema)
    return [call.name for call in reply.tool_calls]


@pytest.mark.parametrize("has_marker_tokens", [False, True])
@pytest.mark.parametrize("calls", [HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL])
def test_whatever_the_grammar_allows_parses_as_valid_calls(walker_for, calls, has_marker_tokens):
    walker = walker_for(calls, has_marker_tokens=has_marker_tokens)

    def names(seeds, wanted="", **chat):
        replies = [walker.reply(s, wanted, tools=TOOLS, effort="none", **chat) for s in seeds]
        assert {(reply.text, reply.finish_reason) for reply in replies} == {("", "tool_calls")}
        return [check_calls(reply) for reply in replies]

    required = names(range(8), tool_choice="required")
    assert {name for each in required for name in each} == {"weather", "time"}
    assert names(range(3), tool_choice=named("time")) == [["time"]] * 3
    assert all(
        len(n) == 1 for n in names(range(8), tool_choice="required", parallel_tool_calls=False)
    )
    assert all(names(range(3), calls.opener))  # strict tools hold a call that the model chose
    free = walker.reply(0, "No.<end>", tools=TOOLS, effort="none")
    assert (free.text, free.tool_calls) == ("No.", [])


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (HERMES, "\n".join(['<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'] * 2)),
        (LLAMA3, "; ".join(['{"name": "time", "parameters": {}}'] * 2)),
        (MISTRAL, "[TOOL_CALLS] " + json.dumps([{"name": "time", "arguments": {}}] * 2)),
        (NEWER_MISTRAL, "[TOOL_CALLS]time[ARGS]{}" * 2),
    ],
)
def test_a_model_may_write_required_calls_as_it_was_trained_to(walker_for, calls, text):
    walker = walker_for(calls)
    reply = walker.reply(0, f"{text}<end>", tools=TOOLS, tool_choice="required")
    assert reply.token_ids == walker.tokenizer.encode(f"{text}<end>").token_ids
    assert check_calls(reply) == ["time", "time"]


@pytest.mark.parametrize("has_marker_tokens", [False, True])
@pytest.mark.parametrize(("effort", "opening"), [("high", ""), (None, "<think>")])
def test_reasoning_is_free_and_the_answer_is_not(walker_for, has_marker_tokens, effort, opening):
    walker = walker_for(has_marker_tokens=has_marker_tokens)
    wanted = f"{opening}Any <thing>.\n</think>\n\nmaybe"
    reply = walker.reply(0, wanted, form={"choice": ["yes", "no"]}, effort=effort)
    assert (reply.reasoning, reply.text in ("yes", "no")) == ("Any <thing>.", True)


def test_reasoning_cannot_be_ended_by_spelling_its_marker_out(walker_for):
    wanted = [*"a</think>no", "</think>", "yes"]
    reply = walker_for().reply(0, wanted, form={"choice": ["yes"]}, effort="high")
    assert (reply.reasoning, reply.text) == ("a</think>no", "yes")


def test_a_call_whose_marker_is_spelled_out_does_not_escape_its_schema(walker_for):
    text = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
    reply = walker_for(HERMES).reply(0, [*text, "<end>"], tools=TOOLS, effort="none")
    assert (reply.text, reply.tool_calls) == (text, [])


def test_mistrals_thought_and_call_id_are_allowed(tiny_llama):
    source = add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama))
    walker = Walker(source, NEWER_MISTRAL, MISTRAL_THINK_TAGS)
    wanted = "[THINK]Hm[/THINK][TOOL_CALLS]time[CALL_ID]abcDEF123[ARGS]{}<end>"
    reply = walker.reply(0, wanted, tools=TOOLS, tool_choice="required")
    assert reply.token_ids == walker.tokenizer.encode(wanted).token_ids
    assert (reply.reasoning, check_calls(reply)) == ("Hm", ["time"])


def test_only_allowed_tools_can_be_called(walker_for):
    tools = [{"function": {"name": name}} for name in ("drop", "time")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("time")]}}
    wanted = '<tool_call>\n{"name": "drop", "arguments": {}}\n</tool_call><end>'
    reply = walker_for(HERMES).reply(0, wanted, tools=tools, tool_choice=choice, effort="none")
    assert {call.name for call in reply.tool_calls} == {"time"}


def test_with_tools_and_a_format_the_reply_is_one_or_the_other(walker_for):
    walker, request = walker_for(HERMES), {"form": {"choice": ["yes"]}, "tools": TOOLS}
    replies = [walker.reply(0, wanted, effort="none", **request) for wanted in ("y", "<tool_call>")]
    assert [(r.text, bool(check_calls(r))) for r in replies] == [("yes", False), ("", True)]


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (None, "{}"),
        ({"type": "object", "title": "F", "properties": {}, "required": []}, "{}"),
        ({"properties": {}, "additionalProperties": {}}, '{ "a": 1}'),
        ({"type": "object"}, '{ "a": 1}'),
    ],
)
def test_only_a_tool_with_no_parameters_is_held_to_none(walker_for, parameters, arguments):
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    wanted = '{"name": "f", "parameters": { "a": 1}}'
    reply = walker_for(LLAMA3).reply(0, wanted, tools=tools, tool_choice=named("f"))
    assert reply.tool_calls[0].arguments == arguments


def test_json_whitespace_is_bounded(walker_for):
    reply = walker_for().reply(0, "{" + " " * 100, form={"json": WEATHER}, effort="none")
    assert " " * 40 in reply.text
    assert " " * 41 not in reply.text


def grammar_of(**form):
    writer = GrammarWriter()
    return writer.finish(writer.structured(StructuredOutputsParams(**form)), "field")


SLOW = {"regex": "a?" * 100_000}


@pytest.fixture(scope="module")
def compiler(walker_for):
    with closing(GrammarCompiler(walker_for().vocabulary, cpu_seconds=1)) as compiler:
        yield compiler


def trial_processes():
    return {child for child in psutil.Process().children() if "trial" in " ".join(child.cmdline())}


@pytest.mark.slow
def test_a_grammar_that_crashes_or_hangs_its_compiler_is_refused(compiler):
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(5000)}
    deep = {"type": "string"}
    for _ in range(30):
        deep = {"type": "object", "properties": {"a": deep}}
    for form, reason in [
        ({"json": {"$ref": "#/$defs/0", "$defs": chain | {"5000": {}}}}, "too deeply nested"),
        ({"json": "[" * 100_000}, "too deeply nested"),
        (SLOW, "--grammar-timeout"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"^field: .*{reason}"):
            compiler.compile(grammar_of(**form), 1)
        assert len(compiler.compile(grammar_of(json=deep), 3)) == 3
    # Text with no alternative is not walked through ahead of time.
    assert compiler.compile(grammar_of(regex="(a{9000}){9000}"), 1)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"grammar": "\n" * 20_000 + "root ::= ("}, "neither Lark nor GBNF"),
        ({"json": "{"}, "not JSON"),
        ({"json": '{"const": NaN}'}, "not JSON"),
        ({"json": r'{"pattern": "\ud800"}'}, "pattern"),
    ],
)
def test_a_grammar_is_first_read_by_its_trial(compiler, form, reason):
    grammar = grammar_of(**form)
    with pytest.raises(InvalidRequestError, match=reason):
        compiler.compile(grammar, 1)


@pytest.mark.slow
def test_converting_a_grammar_is_under_the_timeout(compiler):
    for rule in ('root ::= "a"', 'start: "a"'):
        assert compiler.compile(grammar_of(grammar="\n" * 20_000 + rule), 1)
    with pytest.raises(InvalidRequestError, match="--grammar-timeout"):
        compiler.compile(grammar_of(grammar="root ::= " + '"a" ' * 2_000_000), 1)


@pytest.mark.slow
def test_a_grammars_copies_count_against_its_memory(walker_for):
    grammar = grammar_of(json={"enum": [f"number {number * 7919}" for number in range(20_000)]})
    with closing(GrammarCompiler(walker_for().vocabulary, cpu_seconds=60)) as compiler:
        assert compiler.compile(grammar, 2)
        with pytest.raises(InvalidRequestError, match="too large"):
            compiler.compile(grammar, 4096)


def test_masks_that_stay_slow_end_their_request(walker_for, compiler, monkeypatch):
    clock = count(step=0.02)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    letter = walker_for().tokenizer.encode("a").token_ids[0]

    def step(matchers):
        for matcher in matchers:
            matcher.advance(letter)

    few = compiler.submit(grammar_of(regex=".*"), 8).result()
    for _ in range(100):
        step(few)
    many = compiler.submit(grammar_of(regex=".*"), 128).result()
    with pytest.raises(GrammarError, match="fewer samples"):
        step(many)
    step(compiler.compile(grammar_of(regex=".*"), 128))  # with nobody to hold up


@pytest.mark.parametrize("regex", ["a", "("])
def test_a_compiled_grammar_is_freed_without_the_collector(compiler, regex):
    """The engine seldom collects, and the collector cannot see how large a matcher is."""
    with gc_paused():
        future = weakref.ref(compiler.submit(grammar_of(regex=regex), 2))
        compiler.submit(grammar_of(regex="a later and longer one"), 1).result()
        assert future() is None


@pytest.mark.slow
def test_slow_grammars_do_not_hold_up_a_quick_one(compiler):
    slow = [compiler.submit(grammar_of(**SLOW), 1) for _ in range(50)]
    assert compiler.submit(grammar_of(regex="a"), 1).result()
    assert sum(future.cancel() for future in slow[1:]) == 49
    assert "more than 1 s (--grammar-timeout)" in str(slow[0].exception())


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "cannot start .*No such file"), ("echo broken >&2; exit 3", r"status 3 \(broken\)")],
)
def test_a_trial_that_cannot_start_is_not_the_grammars_fault(
    walker_for, monkeypatch, tmp_path, script, cause
):
    python = tmp_path / "python"
    if script is not None:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    compiler = GrammarCompiler(walker_for().vocabulary, 1)
    with closing(compiler), pytest.raises(RequestFailedError, match=cause):
        compiler.compile(grammar_of(regex="a"), 1)


@pytest.mark.slow
def test_a_stopped_trial_times_out_and_is_replaced(walker_for, monkeypatch):
    monkeypatch.setattr("ferrule.frontend.structured_output.compiler._WALL_SLACK_SECONDS", 0)
    grammar, others = grammar_of(regex="a"), trial_processes()
    with closing(GrammarCompiler(walker_for().vocabulary, cpu_seconds=0.2)) as compiler:
        assert compiler.compile(grammar, 1)
        (trial,) = trial_processes() - others
        trial.suspend()
        with pytest.raises(RequestFailedError, match="timed out"):
            compiler.compile(grammar, 1)
        assert not trial.is_running()
        assert compiler.compile(grammar, 1)
    assert trial_processes() == others


def test_a_model_that_cannot_be_constrained_says_why(walker_for):
    vocabulary = walker_for().vocabulary
    for unfit, reason in [
        (None, "no tokenizer"),
        (replace(vocabulary, eos_token_ids=()), "no end token"),
        (replace(vocabulary, tokenizer_json="{}"), "cannot use this tokenizer"),
    ]:
        with pytest.raises(InvalidRequestError, match=reason):
            GrammarCompiler(unfit, 1).compile(grammar_of(regex="a"), 1)
    with pytest.raises(GrammarError, match="model does not have"):
        walker_for().compile(grammar_of(grammar="start: <[260]>"), 259)


class Failing(ShiftingConstraint):
    def __init__(self, method, calls):
        super().__init__()
        self._method, self._calls = method, calls

    def allowed_tokens(self):
        self._count("allowed_tokens")
        return super().allowed_tokens()

    def advance(self, token_id):
        self._count("advance")
        super().advance(token_id)

    def _count(self, method):
        self._calls -= method == self._method
        if self._calls == 0:
            raise LookupError("stuck")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("method", ["allowed_tokens", "advance"])
def test_a_constraint_that_fails_ends_only_its_own_request(overlap, method):
    def run(constraint):
        engine = start_device_free(block_size=4, num_kv_blocks=5, async_scheduling=overlap)
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        engine.add(Request(0, prompt_of(4), params))
        engine.add(Request(1, prompt_of(4, salt=1), params), constraint)
        updates = []
        while engine.has_work:
            updates += engine.step()
        assert (engine.stats().num_blocks_held, engine.stats().preemptions) == (0, 1)
        return [[update for update in updates if update.request_id == i] for i in (0, 1)]

    (expected, _), (neighbour, failed) = run(ShiftingConstraint()), run(Failing(method, 9))
    assert neighbour == expected
    assert (failed[-1].finish_reason, failed[-1].error) == ("error", "stuck")


def test_a_constraint_with_no_first_mask_is_refused():
    engine = start_device_free()
    with pytest.raises(InvalidRequestError, match="stuck"):
        engine.add(Request(0, [1], SamplingParams()), Failing("allowed_tokens", 1))
    assert not engine.has_work
