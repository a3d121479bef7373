"""Compiling and following grammars: a bad one harms only its own request."""

import sys
import time
import weakref
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

import psutil
import pytest
import transformers

from ferrule import SamplingParams
from ferrule.core.errors import InvalidRequestError, RequestFailedError
from ferrule.core.gc_control import gc_paused
from ferrule.core.request import Request
from ferrule.frontend.params import StructuredOutputsParams
from ferrule.frontend.structured_output.compiler import GrammarCompiler
from ferrule.frontend.structured_output.definition import GrammarWriter
from ferrule.frontend.structured_output.matcher import GrammarError, Matcher, Vocabulary
from ferrule.frontend.structured_output.translate import translate
from tests.core.harness import prompt_of
from tests.support.device_free import ShiftingConstraint, start_device_free
from tests.support.scripted_chat import VOCAB_SIZE, add_markers

END = 2


@pytest.fixture(scope="module")
def vocabulary(tiny_llama):
    source = add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama))
    return Vocabulary(source.backend_tokenizer.to_str(), len(source), VOCAB_SIZE, (END,))


def grammar_of(**form):
    writer = GrammarWriter()
    return writer.finish(writer.structured(StructuredOutputsParams(**form)), "field")


SLOW = {"regex": "a?" * 100_000}


@pytest.fixture(scope="module")
def compiler(vocabulary):
    with closing(GrammarCompiler(vocabulary, cpu_seconds=1)) as compiler:
        yield compiler


def check_processes():
    return {
        child
        for child in psutil.Process().children()
        if "compile_check" in " ".join(child.cmdline())
    }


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
def test_a_grammar_is_first_read_by_the_compile_check(compiler, form, reason):
    grammar = grammar_of(**form)
    with pytest.raises(InvalidRequestError, match=reason):
        compiler.compile(grammar, 1)


@pytest.mark.extended
@pytest.mark.slow
def test_converting_a_grammar_is_under_the_timeout(compiler):
    for rule in ('root ::= "a"', 'start: "a"'):
        assert compiler.compile(grammar_of(grammar="\n" * 20_000 + rule), 1)
    with pytest.raises(InvalidRequestError, match="--grammar-timeout"):
        compiler.compile(grammar_of(grammar="root ::= " + '"a" ' * 2_000_000), 1)


@pytest.mark.extended
@pytest.mark.slow
def test_a_grammars_copies_count_against_its_memory(vocabulary):
    grammar = grammar_of(json={"enum": [f"number {number * 7919}" for number in range(20_000)]})
    with closing(GrammarCompiler(vocabulary, cpu_seconds=60)) as compiler:
        assert compiler.compile(grammar, 2)
        with pytest.raises(InvalidRequestError, match="too large"):
            compiler.compile(grammar, 4096)


def test_masks_that_stay_slow_end_their_request(byte_tokenizer, compiler, monkeypatch):
    clock = count(step=0.02)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    letter = byte_tokenizer.encode("a").token_ids[0]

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
    """Checks for reference cycles, since the engine seldom collects and matchers are large."""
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
def test_a_compile_check_that_cannot_start_is_not_the_grammars_fault(
    vocabulary, monkeypatch, tmp_path, script, cause
):
    python = tmp_path / "python"
    if script is not None:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    compiler = GrammarCompiler(vocabulary, 1)
    with closing(compiler), pytest.raises(RequestFailedError, match=cause):
        compiler.compile(grammar_of(regex="a"), 1)


@pytest.mark.slow
def test_a_stopped_compile_check_times_out_and_is_replaced(vocabulary, monkeypatch):
    monkeypatch.setattr("ferrule.frontend.structured_output.compiler._WALL_SLACK_SECONDS", 0)
    grammar, others = grammar_of(regex="a"), check_processes()
    with closing(GrammarCompiler(vocabulary, cpu_seconds=0.2)) as compiler:
        assert compiler.compile(grammar, 1)
        (process,) = check_processes() - others
        process.suspend()
        with pytest.raises(RequestFailedError, match="timed out"):
            compiler.compile(grammar, 1)
        assert not process.is_running()
        assert compiler.compile(grammar, 1)
    assert check_processes() == others


def test_a_model_that_cannot_be_constrained_says_why(vocabulary):
    for unfit, reason in [
        (None, "no tokenizer"),
        (replace(vocabulary, eos_token_ids=()), "no end token"),
        (replace(vocabulary, tokenizer_json="{}"), "cannot use this tokenizer"),
    ]:
        with pytest.raises(InvalidRequestError, match=reason):
            GrammarCompiler(unfit, 1).compile(grammar_of(regex="a"), 1)
    build = partial(Matcher.compile, vocabulary.load(), model_size=259)
    with pytest.raises(GrammarError, match="model does not have"):
        translate(grammar_of(grammar="start: <[260]>").source, build)


class FailingConstraint(ShiftingConstraint):
    """A constraint whose `method` raises on the call with the number `calls`."""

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

    (expected, _), (neighbour, failed) = (
        run(ShiftingConstraint()),
        run(FailingConstraint(method, 9)),
    )
    assert neighbour == expected
    assert (failed[-1].finish_reason, failed[-1].grammar_error) == ("error", "stuck")


def test_a_constraint_with_no_first_mask_is_refused():
    engine = start_device_free()
    with pytest.raises(InvalidRequestError, match="stuck"):
        engine.add(Request(0, [1], SamplingParams()), FailingConstraint("allowed_tokens", 1))
    assert not engine.has_work
