"""Tests what the host keeps of a slot from one step to the next, and what it uploads."""

import numpy as np
import pytest

from ferrule.backends import sdk
from ferrule.backends.portable.slot_rows import PortablePutRow
from ferrule.backends.sdk_torch import TorchDevice
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import ForcedTokens, generate, greedy, open_engine, random_prompts
from tests.support.ops import get_op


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


@pytest.fixture
def wide_engine(tmp_path, monkeypatch):
    """An engine with a vocabulary of 32,000, and the size of each upload that it makes."""
    model, sizes = save_tiny_model(tmp_path, vocab_size=32_000, num_hidden_layers=1), []
    with open_engine(model, device="portable", async_scheduling=True) as engine:
        device, upload = engine.executor._device, engine.executor._device.upload

        def counting(tree):
            sizes.append(sum(array.nbytes for array in sdk.leaves(tree)))
            return upload(tree)

        monkeypatch.setattr(device, "upload", counting)
        yield engine, sizes


def test_a_batch_of_requests_is_admitted_and_run_in_two_small_uploads(wide_engine):
    engine, sizes = wide_engine
    params = greedy(1, repetition_penalty=1.2, logit_bias={7: 1})
    generate(engine, random_prompts(*[10] * 64), params)
    bias, history_and_step = sizes
    assert bias <= 64 * 16
    assert history_and_step < 32_000  # a quarter of one dense row


def test_the_masks_of_a_step_go_up_together_as_bits(wide_engine):
    engine, sizes = wide_engine
    for index in range(64):
        engine.add(Request(index, [5], greedy(3)), ForcedTokens([index, 1, 2]))
    while engine.has_work:
        engine.step()
    assert [size // (64 * 32_000 // 8) for size in sizes if size > 8000] == [1] * 3


def test_a_backend_with_only_put_row_gets_the_same_rows():
    device, ids = TorchDevice("cpu"), np.array([[2, 0], [0, 2], [1, 33]], np.int32)
    masks = np.array([[0b101, 0b10], [-1, 0]], np.int32)
    rows = sdk.SparseRows(ids[0], masks, (ids[1], ids[2], np.array([4, 5], np.float32)))
    op = get_op(device, sdk.PutSparseRows, 34, [PortablePutRow])
    table = device.zeros((3, 34), "float32") + 1
    for part in op.prepare(rows, None):
        table = op(table, device.upload(part))
    assert table.tolist() == [
        [0, 4, *[0] * 30, -np.inf, -np.inf],
        [1] * 34,
        [0, -np.inf, 0, *[-np.inf] * 30, 5],
    ]
