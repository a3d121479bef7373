"""The `ferrule run-batch` command."""

import argparse
import logging
import signal
import sys

from ferrule.batch.options import BatchOptions
from ferrule.cli.serve_parser import SERVE_GROUPS, ServeParser
from ferrule.core.config import EngineOptions
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.server.options import HttpOptions
from ferrule.settings import make_options
from ferrule.vllm_flags import VLLM_BATCH_FLAGS, VLLM_ONLY_FLAGS

logger = logging.getLogger(__name__)

_SOME_LINES_FAILED = 3
_TERMINATED = 128 + signal.SIGTERM
_NETWORK_FIELDS = [
    name for name in HttpOptions.model_fields if not name.startswith(("served_model_name", "max_"))
]
"""The server's flags that mean nothing here. They are taken so that its `--config` file works."""


def run_batch(argv: list[str]) -> int:
    """Answer a file of requests in OpenAI's batch format. Run it again to resume."""
    groups = {"batch": BatchOptions} | SERVE_GROUPS
    parser = ServeParser(run_batch.__doc__, "run-batch", groups, VLLM_ONLY_FLAGS + VLLM_BATCH_FLAGS)
    parser.usage = f"{parser.prog} -i FILE -o FILE [options] MODEL"
    for action in parser.flags.values():
        if action.dest in _NETWORK_FIELDS:
            action.help = argparse.SUPPRESS
    values = parser.parse_options(argv)
    batch = make_options(BatchOptions, values)
    if not batch.input_file or not batch.output_file:
        parser.error("both -i/--input-file and -o/--output-file are required")
    for name in _NETWORK_FIELDS:
        if values.pop(name, None):
            logger.info("--%s changes nothing: a batch opens no port", name.replace("_", "-"))
    from asyncio import CancelledError

    from ferrule.batch import run
    from ferrule.distributed.placement import with_torchrun_settings
    from ferrule.server.serve import serve

    engine = with_torchrun_settings(make_options(EngineOptions, values))
    text, queue = make_options(TextOptions, values), make_options(QueueOptions, values)
    http = make_options(HttpOptions, values)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))  # the default skips cleanup
    if engine.node_rank:  # only node 0 has the files, and the others work as they do for a server
        serve(engine, text, queue, http)
        return 0
    try:
        return _SOME_LINES_FAILED if run.run_batch(batch, engine, text, queue, http) else 0
    except CancelledError:
        return _TERMINATED
