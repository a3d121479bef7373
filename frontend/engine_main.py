"""The entry point of an engine process, which gives the engine loop its grammar compiler."""

import msgspec

from ferrule.distributed.engine_messages import GrammarSetup
from ferrule.distributed.engine_process import run_engine
from ferrule.frontend.structured_output.compiler import GrammarCompiler
from ferrule.frontend.structured_output.matcher import Vocabulary


def _create_compiler(setup: GrammarSetup) -> GrammarCompiler:
    return GrammarCompiler(msgspec.convert(setup.vocabulary, Vocabulary | None), setup.cpu_seconds)


if __name__ == "__main__":
    run_engine(_create_compiler)
