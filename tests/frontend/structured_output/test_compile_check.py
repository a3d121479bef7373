"""The process that tries grammars: its stack, and its end."""

import resource
from contextlib import closing

import psutil
import pytest

from ferrule.frontend.params import StructuredOutputsParams
from ferrule.frontend.structured_output.compile_check import Attempt, CompileCheck
from ferrule.frontend.structured_output.definition import GrammarWriter
from ferrule.frontend.structured_output.matcher import GrammarError, Vocabulary
from tests.support.servers import TIMEOUT


@pytest.fixture
def vocabulary(tiny_llama):
    return Vocabulary((tiny_llama / "tokenizer.json").read_text(), 300, 300, (2,))


def chain_of_references(length):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(length)}
    schema, writer = {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}, GrammarWriter()
    grammar = writer.finish(writer.structured(StructuredOutputsParams(json=schema)), "field")
    return Attempt(grammar.source, 1, 10)


def test_a_check_has_the_same_stack_whatever_the_default_is(vocabulary):
    # glibc would give a fork's new thread the stack of a dead one, up to four times as large.
    limits = resource.getrlimit(resource.RLIMIT_STACK)
    with closing(CompileCheck(vocabulary, TIMEOUT)) as check:
        resource.setrlimit(resource.RLIMIT_STACK, (4 * 2**20, limits[1]))
        try:
            check.run(chain_of_references(50))
        finally:
            resource.setrlimit(resource.RLIMIT_STACK, limits)
        with pytest.raises(GrammarError, match="too deeply nested"):
            check.run(chain_of_references(900))


def test_a_check_that_is_dropped_ends_its_process(vocabulary):
    others, check = set(psutil.Process().children()), CompileCheck(vocabulary, TIMEOUT)
    check.run(chain_of_references(1))
    (process,) = set(psutil.Process().children()) - others
    del check
    assert not process.is_running()
