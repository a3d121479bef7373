"""Runs random traffic on random engines, while the executor and harness check every step."""

from itertools import chain, product
from random import Random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ferrule.core.limits import UNLIMITED
from ferrule.core.thinking_budget import ThinkingBudget
from tests.core.harness import START, Harness, prompt_of
from tests.support.device_free import LAYOUTS, VOCAB_SIZE, ShiftingConstraint


def mixes_of(**choices):
    """Returns a hypothesis strategy that picks a value for each key in one draw, for speed."""

    def pick(seed):
        random = Random(seed)
        return {key: random.choice(values) for key, values in choices.items()}

    return st.integers(0, 2**32).map(pick)


engines = mixes_of(
    block_size=[1, 2, 2, 3, 4, 8],
    pool_tokens=[3, 16, 24, 32, 48, 64],
    max_num_seqs=[1, 2, 4, 8, 8, 16],
    max_num_batched_tokens=[1, 4, 5, 8, 16, 32],
    async_scheduling=[False, True],
    enable_prefix_caching=[False, True, True],
    poison=[None, None, 9],
)
step_limits = mixes_of(
    chunk_alignment=[1, 1, 1, 2, 3, 4],
    max_prefills=[1, 2, UNLIMITED],
    mixed_phases=[False, True, True],
    late_masks=[False, True, True],
)
BUDGETS = [
    ThinkingBudget(num_tokens, (START,), ((6,),), (6,), is_begun)
    for num_tokens, is_begun in product((0, 1, 4), (False, True))
]
request_settings = mixes_of(
    thinking_budget=[None] * 12 + BUDGETS,
    max_tokens=[0, 1, 3, 8, 12, 20, None],
    min_tokens=[0, 3],
    priority=[-1, 0, 0, 1],
    group=[None, None, None, -1],
    constraint=[None, None, None, None, ShiftingConstraint],
    may_call_tools=[False, True],
    temperature=[0, 1],
    seed=[None, 7],
    frequency_penalty=[0, 1],
    ignore_eos=[False, True],
    stop_token_ids=[(), (), tuple(range(1, VOCAB_SIZE, 5))],
    logprobs=[None, 2],
    prompt_logprobs=[None, None, None, 0],
)
# Made of a few pieces, so that prompts share prefixes and one block turns up after different ones.
PIECES = [[1, 2, 3, 4], [5, 6, 7, 8], [9]]
prompts = st.sampled_from(
    [list(chain(*parts)) for count in (1, 2, 3, 4) for parts in product(PIECES, repeat=count)]
)
requests = st.tuples(prompts, request_settings)


class EngineMachine(RuleBasedStateMachine):
    harness = None
    layouts = ("plain",)

    @initialize(
        options=engines, limits=step_limits, burst=st.lists(requests, min_size=3), data=st.data()
    )
    def start(self, options, limits, burst, data):
        limits["layout"] = data.draw(st.sampled_from(self.layouts))
        options["num_kv_blocks"] = -(-options.pop("pool_tokens") // options["block_size"])
        budget = options["max_num_batched_tokens"]
        limits["chunk_alignment"] = min(limits["chunk_alignment"], budget)
        self.harness = Harness(backend_options=limits, **options)
        self.engine = self.harness.engine
        self.prompts = {}
        self.add(burst)

    @rule(burst=st.lists(requests, min_size=1, max_size=3))
    def add(self, burst):
        for prompt, chosen in burst:
            prompt = prompt[: self.engine.settings.max_model_len - (chosen["max_tokens"] != 0)]
            if chosen["max_tokens"] is not None:
                chosen["min_tokens"] = min(chosen["min_tokens"], chosen["max_tokens"])
            self.prompts[self.harness.add(prompt, **chosen)] = prompt

    @rule(request=requests, n=st.integers(2, 6))
    def add_samples(self, request, n):
        prompt, chosen = request
        self.add([(prompt, chosen | {"group": -2 - len(self.prompts)})] * n)

    @rule(pick=st.integers(0, 99), request=requests)
    def continue_a_conversation(self, pick, request):
        earlier, (more, chosen) = pick % len(self.prompts), request
        self.add([(self.prompts[earlier] + self.harness.results[earlier].token_ids + more, chosen)])

    @rule(pick=st.integers(0, 99), kept=st.integers(1, 40), request=requests)
    def branch_from_a_conversation(self, pick, kept, request):
        earlier, (more, chosen) = pick % len(self.prompts), request
        text = self.prompts[earlier] + self.harness.results[earlier].token_ids
        self.add([(text[:kept] + more, chosen)])

    @rule(count=st.integers(1, 3))
    def step(self, count):
        for _ in range(count):
            self.harness.step()
            self.blocks_are_accounted_for()

    @rule(count=st.integers(4, 24))
    def step_for_a_while(self, count):
        self.step(count)

    @precondition(lambda self: self.harness.live)
    @rule(steps=st.integers(0, 3), pick=st.integers(0, 3))
    def abort(self, steps, pick):
        live = list(self.harness.live)
        self.step(steps)  # it may end meanwhile, as when an abort crosses the last update
        self.harness.abort(live[pick % len(live)])

    @rule()
    def reset_prefix_cache(self):
        self.engine.reset_prefix_cache()

    @precondition(lambda self: len(self.harness.plans) > 30)
    @rule(hook=st.sampled_from(["before_submit", "before_result"]))
    def interrupt(self, hook):
        def fail(plan):
            raise InterruptedError

        self.add([([1], {"max_tokens": 1, "min_tokens": 0})])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.harness.executor, hook, fail)
            with pytest.raises(InterruptedError):
                self.harness.drain()
        self.harness.forget_requests()
        assert not self.engine.has_work

    @invariant()
    def blocks_are_accounted_for(self):
        self.engine.audit()
        stats = self.engine.stats()
        assert stats.num_running + stats.num_waiting == len(self.harness.live)
        if self.layouts != ("plain",):  # the executor is not told when a group frees a block
            return
        in_flight = self.harness.executor.uncollected
        in_use = {row.request_id for step in in_flight for row in step.plan.rows}
        held = {
            block
            for slot in self.harness.executor.slots.values()
            if slot.admission.request_id in in_use
            or (slot.admission.request_id in self.harness.live and not slot.has_overflowed)
            for block in slot.tables[0].values()
        }
        assert stats.num_blocks_held == len(held)

    def teardown(self):
        if self.harness is None:
            return
        self.harness.drain()
        # Only a pool that is whole again can run a sequence of full length.
        self.harness.run(prompt_of(self.engine.settings.max_model_len - 1, salt=9))
        assert len(self.harness.executor.slots) == 1, "the executor never heard of an end"


class GroupedEngineMachine(EngineMachine):
    layouts = tuple(name for name in LAYOUTS if name != "plain")


TestEngineMachine, TestGroupedEngineMachine = EngineMachine.TestCase, GroupedEngineMachine.TestCase
TestEngineMachine.settings = TestGroupedEngineMachine.settings = settings(
    max_examples=200,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
