"""The `ferrule serve` command."""

import resource
import signal
import sys
from contextlib import suppress

from ferrule.cli.flags import first_env
from ferrule.cli.serve_parser import ServeParser
from ferrule.core.config import EngineOptions
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.server.options import HttpOptions
from ferrule.settings import make_options


def serve(argv: list[str]) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    values = ServeParser(serve.__doc__).parse_options(argv)
    if not values.get("api_key") and (key := first_env("FERRULE_API_KEY", "VLLM_API_KEY")):
        values["api_key"] = [key]
    engine, text = make_options(EngineOptions, values), make_options(TextOptions, values)
    queue, http = make_options(QueueOptions, values), make_options(HttpOptions, values)
    from ferrule.server import serve as server

    # Each client is a file, and the usual soft limit of 1,024 is less than the queue holds.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
    # uvicorn drains on SIGTERM and then raises it again; the default action would skip cleanup.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server.serve(engine, text, queue, http)
