"""`ferrule serve`."""

import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli.flags import with_engine_flags
from ferrule.core.config import EngineOptions
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.server.options import HttpOptions

_KEY_VARIABLES = ("FERRULE_API_KEY", "VLLM_API_KEY")


@with_engine_flags
def serve(
    options: EngineOptions,
    http: HttpOptions,
    queue: QueueOptions,
    text: TextOptions,
    config: Annotated[  # `ServeCommand` has read it by now
        Path | None, typer.Option(metavar="FILE", help="YAML of flags. The command line wins.")
    ] = None,
) -> None:
    """Serve a model over the OpenAI API."""
    if not http.api_key and (key := next(filter(None, map(os.getenv, _KEY_VARIABLES)), None)):
        http = http.model_copy(update={"api_key": [key]})
    from ferrule.server import serve

    # Each client is a file, and the usual soft limit of 1,024 is less than the queue holds.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
    # uvicorn drains on SIGTERM and then raises it again; the default action would skip cleanup.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    serve.serve(options, text, queue, http)
