"""Drives a device-free engine as the frontend would, checking every step and every result."""

from collections import Counter
from dataclasses import fields
from itertools import count
from math import inf

from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from ferrule.core.thinking_budget import TokenBytes
from tests.support.device_free import VOCAB_SIZE, Completion, oracle, start_device_free

START = "<"
"""The text of each odd token, with which reasoning can start."""
TOKEN_BYTES = TokenBytes([b"a", START.encode()] * (VOCAB_SIZE // 2))


def prompt_of(length, salt=0):
    """Makes a prompt. Those with equal salts share a prefix; others differ from the first token."""
    return [1 + (salt + 7 * position) % 61 for position in range(length)]


class Harness:
    """A device-free engine whose plans are checked, and whose results must equal the oracle's."""

    def __init__(self, poison=None, **options):
        self.engine = start_device_free(**options)
        self.executor = self.engine.executor
        self.executor.poison = poison
        self.plans = self.executor.plans
        self.live = {}
        self.results = {}
        self.num_cached_tokens = {}
        self._constraint_types = {}
        self._ids = count()
        self._plans_without_row = Counter()
        self._plans_outranked = 0
        self.executor.before_submit = self.check_plan

    def add(self, prompt, *, group=None, constraint=None, **settings):
        """Adds a request. `settings` are fields of `Request` and of `SamplingParams`."""
        own = {f.name: settings.pop(f.name) for f in fields(Request) if f.name in settings}
        params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | settings)
        request = Request(next(self._ids), prompt, params, group_id=group, **own)
        self.engine.add(request, constraint and constraint(), TOKEN_BYTES)
        self._constraint_types[request.request_id] = constraint
        self.live[request.request_id] = request
        self.results[request.request_id] = Completion()
        return request.request_id

    def add_samples(self, prompt, n, **settings):
        return [self.add(prompt, sample_index=index, **settings) for index in range(n)]

    def steps_until_output(self, request_id):
        """Steps until a request has a token, and returns how many plans that took."""
        before = len(self.plans)
        while not self.results[request_id].token_ids:
            self.step()
        return len(self.plans) - before

    def abort(self, request_id):
        self.engine.abort(request_id)
        if request_id in self.live:
            tokens = self.results[request_id].token_ids
            assert tokens == self._expected(self.live.pop(request_id)).token_ids[: len(tokens)]

    def forget_requests(self):
        """Forgets the live requests, as the frontend does once a step has raised."""
        self.live.clear()
        self.executor.uncollected.clear()

    def step(self):
        before = len(self.plans), len(self.executor.uncollected)
        updates = self.engine.step()
        if self.live:
            assert (len(self.plans), len(self.executor.uncollected)) != before, "the engine stalled"
        assert len(self.executor.uncollected) <= self.engine.settings.overlap
        for update in updates:
            self._check_update(update)
        return updates

    def drain(self):
        """Runs until the engine is idle, and checks that it holds nothing."""
        steps_left = 4 * self.engine.settings.max_model_len * (len(self.live) + 1) ** 2
        while self.engine.has_work:
            assert (steps_left := steps_left - 1), "the requests never end"
            self.step()
        self.engine.audit()
        stats = self.engine.stats()
        assert not self.live, "a request was lost"
        assert (stats.num_running, stats.num_waiting, stats.num_blocks_held) == (0, 0, 0)

    def run(self, prompt, **settings):
        request_id = self.add(prompt, **settings)
        self.drain()
        return self.results[request_id]

    def rows_of(self, request_id):
        return [row for plan in self.plans for row in plan.rows if row.request_id == request_id]

    def check_plan(self, plan):
        in_use = {row.request_id for step in self.executor.uncollected for row in step.plan.rows}
        assert in_use.isdisjoint(plan.finished + plan.preempted), "freed with a step in flight"
        with_row = {row.request_id for row in plan.rows}
        assert with_row <= self.live.keys(), "an ended request was scheduled"
        for row in plan.generation:
            request = self.live[row.request_id]
            num_output = row.start + 2 - len(request.prompt_token_ids)
            assert request.params.max_tokens is None or num_output <= request.params.max_tokens

        slots = {slot.admission.request_id: slot for slot in self.executor.slots.values()}
        running = (slots.keys() & self.live.keys()) - {*plan.preempted} | with_row
        # One that has read NaN from the cache is held back, and then starts again.
        sound = self.live.keys() - self.executor.overflowed
        prefilling = {
            request_id
            for request_id in running & sound - with_row
            if slots[request_id].position < len(slots[request_id].admission.token_ids)
        }
        for request_id in running & sound - prefilling:
            self._plans_without_row[request_id] += 1
            if request_id in with_row:
                self._plans_without_row[request_id] = 0
            assert self._plans_without_row[request_id] < 2, "a generating request is starved"
        self._check_priorities(plan, running, prefilling, sound)

    def _check_priorities(self, plan, running, prefilling, sound):
        def of(request_ids):
            return [self.live[request_id].priority for request_id in request_ids]

        def in_order(earlier, later):
            return max(of(earlier), default=-inf) <= min(of(later), default=inf)

        admitted, waiting = {new.request_id for new in plan.admitted}, self.live.keys() - running
        chunked = [row.request_id for row in plan.context_chunks + plan.last_chunks]
        assert in_order(admitted, waiting), "admitted out of turn"
        assert in_order(running, sound.intersection(plan.preempted)), "preempted out of turn"
        assert in_order(chunked, prefilling), "a less urgent request took the token budget"
        is_outranked = running and min(of(waiting), default=inf) < min(of(running))
        self._plans_outranked = self._plans_outranked + 1 if is_outranked else 0
        assert self._plans_outranked <= 3, "a more urgent request waits for less urgent ones"

    def _check_update(self, update):
        assert update.request_id in self.live, "an update after the end"
        result = self.results[update.request_id]
        if update.prompt_logprobs is not None:
            assert not result.token_ids, "prompt logprobs after the first update"
            result.prompt_logprobs = list(update.prompt_logprobs)
        if update.logprobs is not None:
            result.logprobs = (result.logprobs or []) + update.logprobs
        result.token_ids += update.token_ids
        result.finish_reason = update.finish_reason
        if update.finish_reason != "error":
            cached = self.num_cached_tokens.setdefault(update.request_id, update.num_cached_tokens)
            assert cached == update.num_cached_tokens
            assert cached < len(self.live[update.request_id].prompt_token_ids)
        if update.finish_reason is not None:
            assert result == self._expected(self.live.pop(update.request_id))

    def _expected(self, request):
        constraint = self._constraint_types[request.request_id]
        return oracle(
            request.prompt_token_ids,
            request.params,
            seed=self.executor.seeds.get(request.request_id, 0),
            max_model_len=self.engine.settings.max_model_len,
            constraint=constraint and constraint(),
            thinking_budget=request.thinking_budget,
            poison=self.executor.poison,
            layout=self.executor.layout,
        )
