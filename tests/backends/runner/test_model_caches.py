"""Tests how real models' layers are grouped, and how many sequences their pools then hold."""

import re
from types import SimpleNamespace

import pytest

from ferrule.backends.runner.model_caches import plan_caches
from ferrule.backends.sdk import AttentionSpec, ConfigError, Settings, StepLimits
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, generate, greedy, open_engine, random_prompts


class Layer:
    """Stands in for an attention op that keeps `size` bytes for each token."""

    kind, name, allows_freed_blocks = "attention", "test", True

    def __init__(self, window=None, size=8192):
        self.spec = AttentionSpec(
            num_heads=1, num_kv_heads=1, head_size=size, scale=1, block_size=16, window=window
        )

    def bytes_per_block(self):
        return 16 * self.spec.head_size


def sequences_held(layers, length, shares_caches=True, budget=2**36):
    """Returns how many sequences that decode at `length` tokens fit in `budget` bytes."""
    limits = StepLimits(max_tokens=2048)
    settings = Settings(
        limits=limits, block_size=16, max_model_len=2**17, max_logprobs=1, overlap=False
    )
    caches = plan_caches(SimpleNamespace(attentions=layers, shares_caches=shares_caches), settings)
    base_bytes, block_bytes = caches.bytes_needed()
    sizes = caches.layout.pool_sizes((budget - base_bytes) // block_bytes)
    return min(
        sizes[pool] / count for pool, count in caches.layout.peak_blocks(length, 16, 1).items()
    )


def gemma(num_layers, window, full_size=8192):
    full, sliding = Layer(size=full_size), Layer(window)
    return [sliding if (index + 1) % 6 else full for index in range(num_layers)]


@pytest.mark.parametrize(("num_layers", "window"), [(26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_gemma_3_holds_five_times_the_long_sequences_and_nearly_as_many_short_ones(
    num_layers, window
):
    def gain(length):
        layers = gemma(num_layers, window)
        return sequences_held(layers, length) / sequences_held(layers, length, shares_caches=False)

    assert gain(32768) > 5
    assert gain(256) > 0.88


def test_an_op_that_does_not_allow_freed_blocks_keeps_them_all():
    layers = gemma(12, 1024)
    layers[0].allows_freed_blocks = False
    assert sequences_held(layers, 32768) == sequences_held(layers, 32768, shares_caches=False)


@pytest.mark.parametrize(("family", "least"), [("lfm2", 0.99), ("qwen3_5_text", 0.5)])
def test_states_are_plenty_where_they_are_cheap(tmp_path, family, least):
    model = save_tiny_model(tmp_path, family, max_position_embeddings=2**16)
    with open_engine(model, device="cpu", num_kv_blocks=4096) as engine:
        line = engine.executor.describe()["cache pools"]
    assert least * 4096 * 16 / 256 < int(re.search(r"(\d+) states", line)[1]) < 300


def test_pools_of_unlike_blocks_fill_up_together_at_a_typical_length():
    layers = gemma(60, 1024, full_size=4096)
    ideal = 2**36 / (10 * 8192 * 4096 + 50 * 1040 * 8192)
    assert sequences_held(layers, 8192) == pytest.approx(ideal, rel=0.02)


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_an_engine_with_windows_runs_sequences_that_its_blocks_alone_would_not_hold(
    tmp_path, device
):
    model = save_tiny_model(tmp_path, "gemma3_text", num_hidden_layers=6, sliding_window_pattern=6)
    prompts = random_prompts(*[300] * 4)
    options = {"num_kv_blocks": 24, "max_num_batched_tokens": 48, "dtype": "float32"}  # 384 tokens
    with open_engine(model, device=device, **options) as engine:
        assert engine.settings.max_model_len == 512
        outputs = generate(engine, prompts, greedy(60, logprobs=1))
        assert engine.stats().preemptions == 0
    assert max(map(Reference(model).largest_error, prompts, outputs)) < 2e-4


def test_the_entries_of_freed_blocks_repeat_a_full_block(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "mistral", sliding_window=9)
    with open_engine(
        model, device="portable", max_num_batched_tokens=16, enable_prefix_caching=False
    ) as engine:
        ((op, _),), tables = engine.executor._caches.meta_users, []
        prepare = op.prepare
        monkeypatch.setattr(
            op, "prepare", lambda batch: tables.append(batch.layout) or prepare(batch)
        )
        generate(engine, random_prompts(100), greedy(1))
    (table,) = tables[-1].block_tables.tolist()
    assert table[:6] == [table[5]] * 6 != [table[6]] * 6


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_the_pools_keep_within_the_bytes_that_are_asked_for(tmp_path, family):
    model, budget = save_tiny_model(tmp_path, family), 3_000_000
    with open_engine(model, device="cpu", kv_cache_memory_bytes=budget) as engine:
        taken = sum(array.nbytes for array in engine.executor._launcher.kv)
    assert 0.97 * budget < taken <= budget
    with pytest.raises(ConfigError, match="the KV pool is too small"):
        open_engine(model, device="cpu", kv_cache_memory_bytes=60_000, max_model_len=512)
