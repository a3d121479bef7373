"""A stand-in for the engine process, whose reports a test supplies."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import fields

from ferrule.core.engine import EngineStats
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.codec import decoder, encode
from ferrule.distributed.engine_client import EngineError
from ferrule.distributed.replicas import Replica
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.options import QueueOptions
from ferrule.frontend.params import RequestOptions, SamplingParams
from ferrule.frontend.request_state import RequestState
from ferrule.server.metrics import PrometheusStatLogger

MAX_UNREAD = 20
STATS = EngineStats(*[0] * len(fields(EngineStats)))


class ScriptedEngine:
    """Records the commands that it is sent, and reports what `report` is given."""

    def __init__(self):
        self.commands = []
        self._reports = asyncio.Queue()

    @property
    def submitted(self):
        return [r for c in self.commands if isinstance(c, messages.Submit) for r in c.requests]

    @property
    def aborted(self):
        return [i for c in self.commands if isinstance(c, messages.Abort) for i in c.request_ids]

    def send(self, command):
        self.commands.append(decoder(messages.Command)(encode(command)))

    async def reports(self):
        while True:
            report = await self._reports.get()
            self._reports.task_done()
            if isinstance(report, EngineError):
                raise report
            yield report

    async def report(self, *reports):
        """Returns once the dispatcher has handled the reports."""
        for report in reports:
            self._reports.put_nowait(report)
        await self._reports.join()


class ScriptedFrontend:
    """A dispatcher with a queue of four sequences, its scripted engines and its metrics."""

    def __init__(self, tokenizer, num_engines):
        self.engines = [ScriptedEngine() for _ in range(num_engines)]
        self.engine = self.engines[0]
        options = QueueOptions(max_unread_chunks=MAX_UNREAD, max_num_queued_reqs=4)
        self.dispatcher = Dispatcher([Replica(engine, STATS) for engine in self.engines], options)
        self._stat_logger = PrometheusStatLogger("model", [])
        self.dispatcher.set_stat_logger(self._stat_logger)
        self.task = asyncio.create_task(self.dispatcher.run())
        self._tokenizer = tokenizer

    def request(self, prompts="a", grammar=None, **params):
        """Makes a request with a prompt for each character of `prompts`."""
        prompts = [self._tokenizer.encode(prompt) for prompt in prompts]
        params, options = SamplingParams(**params), RequestOptions(priority=-3)
        return RequestState(self._tokenizer, prompts, params, options, grammar=grammar)

    def submit(self, *arguments, **keywords):
        return self.dispatcher.submit(self.request(*arguments, **keywords))

    def metric(self, name, **labels):
        labels = {"model_name": "model"} | labels
        return self._stat_logger.registry.get_sample_value(f"ferrule:{name}", labels)

    def outcomes(self):
        """Returns the number of requests that ended in each way that occurred."""
        names = "completed", "failed", "aborted"
        counts = {name: self.metric("requests_ended_total", outcome=name) for name in names}
        return {name: count for name, count in counts.items() if count}


@asynccontextmanager
async def scripted_frontend(tokenizer, num_engines=1):
    frontend = ScriptedFrontend(tokenizer, num_engines)
    async with asyncio.timeout(60):
        yield frontend
    frontend.task.cancel()
