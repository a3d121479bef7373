"""The real HTTP application on loopback, in a thread, over an engine that writes a test's script.

It starts in a fraction of a second, so real clients can be tested on exact output.
"""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from functools import cached_property

import httpx
import uvicorn

from ferrule.core.request import RequestUpdate
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.replicas import Replica
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.frontend import Frontend
from ferrule.frontend.options import QueueOptions
from ferrule.server.app import create_app
from ferrule.server.options import HttpOptions
from tests.support.scripted_engine import STATS, ScriptedEngine
from tests.support.servers import TIMEOUT, Server, wait_until


class _PlayingEngine(ScriptedEngine):
    """Answers each request with `script`, a token a step, or leaves it waiting if that is None."""

    def __init__(self, model):
        super().__init__()
        self.script = "Hi"
        self.refusal = None
        """The reason and the field with which to refuse each request instead."""
        self.num_cached_tokens = 0
        self._model = model

    def send(self, command):
        super().send(command)
        for request in command.requests if isinstance(command, messages.Submit) else ():
            if self.refusal is not None:
                self.put(messages.Refused(request.request_id, *self.refusal))
            elif self.script is not None:
                self.put(*self.steps(request, self.script))

    def put(self, *reports):
        for report in reports:
            self._reports.put_nowait(report)

    def steps(self, request, script):
        """Yields the reports of a script, cut at `max_tokens` or the context as an engine would."""
        model = self._model
        token_ids = [*model.ids(script), model.tokenizer.source.eos_token_id]
        most = model.input_processor.limits.max_model_len - len(request.prompt_token_ids)
        most = most if request.params.max_tokens is None else min(most, request.params.max_tokens)
        updates = [RequestUpdate(request.request_id, [i]) for i in token_ids[:most]]
        updates[-1].finish_reason = "stop" if len(token_ids) <= most else "length"
        for update in updates:
            update.num_cached_tokens = self.num_cached_tokens
            yield messages.Progress([update], STATS)


class ScriptedServer:
    """A running application with its `engine`, an httpx client (`http`) and the SDKs' clients."""

    metrics, connect, send_unread = Server.metrics, Server.connect, Server.send_unread
    client = cached_property(Server.client.func)

    def __init__(self, engine, loop, url, api_key):
        self.engine = engine
        self.url = url
        self.api_key = api_key
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT, trust_env=False)
        self._loop = loop

    @cached_property
    def anthropic(self):
        import anthropic  # it takes a second, and many users of this file never need it

        return anthropic.Anthropic(
            base_url=self.url,
            api_key=self.api_key or "unused",
            max_retries=0,
            timeout=TIMEOUT,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    @property
    def last_request(self):
        return self.engine.submitted[-1]

    def report(self, *reports):
        """Hands the frontend reports for requests that were left waiting."""
        self._loop.call_soon_threadsafe(self.engine.put, *reports)


@contextmanager
def scripted_server(model, queue=None, **options):
    """Serves a `ScriptedModel` under the name "scripted". `options` are `HttpOptions`."""
    engine, loop, http = _PlayingEngine(model), asyncio.new_event_loop(), HttpOptions(**options)
    dispatcher = Dispatcher([Replica(engine, STATS)], queue or QueueOptions())
    frontend = Frontend(model.input_processor, dispatcher)
    app = create_app(frontend, http, ["scripted"])
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def serve():
        dispatching = asyncio.create_task(dispatcher.run())
        await server.serve([listener])
        dispatching.cancel()

    def run():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield ScriptedServer(engine, loop, url, next(iter(http.api_key), None))
    finally:
        server.should_exit = server.force_exit = True
        thread.join(TIMEOUT)
        frontend.close()


def server_events(lines):
    """Yields the name and the data of each event in a stream's lines. A comment is named ":"."""
    name = None
    for line in lines:
        key, _, value = line.partition(": ")
        if key == "event":
            name = value
        elif key == "data":
            yield name, value if value == "[DONE]" else json.loads(value)
            name = None
        elif line:
            assert key == "", line
            yield ":", value
