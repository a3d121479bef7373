"""What the host keeps of a slot from one step to the next."""

from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from tests.support.engines import generate, greedy, open_engine, random_prompts


def test_the_next_request_in_a_slot_is_sampled_with_its_own_settings(tiny_llama):
    hot = SamplingParams(temperature=1e3, seed=0, max_tokens=8, ignore_eos=True, logprobs=1)
    with open_engine(tiny_llama, device="cpu", max_num_seqs=1) as engine:
        before, drawn, after = generate(engine, [[5]] * 3, [greedy(8), hot, greedy(8)])
    assert before == after
    assert len(drawn.logprobs) == 8
    assert drawn.token_ids != before.token_ids


def test_a_prompt_is_kept_only_until_its_last_chunk(tiny_llama):
    with open_engine(tiny_llama, device="cpu", max_num_batched_tokens=16) as engine:
        engine.add(Request(0, random_prompts(20)[0], greedy(5)))
        kept = []
        for _ in range(2):
            engine.step()
            kept.append(len(engine.executor._slots.admissions[0].token_ids))
    assert kept == [20, 0]


def test_a_stop_can_be_sampled_again_once_its_ban_is_lifted(tiny_llama):
    with open_engine(tiny_llama, device="cpu") as engine:
        plain = generate(engine, [[5]], greedy(8))[0].token_ids
        stop = next(token_id for token_id in plain if token_id != plain[0])
        (stopped,) = generate(engine, [[5]], greedy(8, min_tokens=1, stop_token_ids=[stop]))
    assert stopped.token_ids == plain[: plain.index(stop) + 1]
