"""Tests the JAX plugin, where arrays are immutable and every shape is compiled."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest
import transformers

from ferrule.backends.sdk import (
    ConfigError,
    SamplingParams,
    leaves,
)
from tests.support.checkpoints import SMOLLM2, save_tiny_model
from tests.support.device_free import ShiftingConstraint
from tests.support.engines import Reference, generate, greedy, open_engine, random_prompts
from tests.support.servers import run_server

pytestmark = pytest.mark.slow

VOCAB_SIZE = 64
SMALLEST = {"device": "jax", "max_num_seqs": 1, "max_num_batched_tokens": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    folder = tmp_path_factory.mktemp("tiny-qwen3")
    return save_tiny_model(folder, "qwen3", vocab_size=VOCAB_SIZE, **window)


@pytest.fixture(scope="module")
def engine(model):
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "num_kv_blocks": 12}
    with open_engine(model, device="jax", **sizes) as engine:
        yield engine


def prompts_of(*lengths, seed=0):
    return random_prompts(*lengths, vocab_size=VOCAB_SIZE, seed=seed)


def every_feature(seed):
    return SamplingParams(
        seed=seed,
        max_tokens=40,
        min_tokens=40,
        top_k=30,
        top_p=0.9,
        min_p=0.01,
        repetition_penalty=1.2,
        frequency_penalty=0.3,
        logit_bias={5: 2},
        logprobs=2,
    )


@contextmanager
def compiler_events():
    """Collects JAX's trace, lowering and compile events, even those of a bare `x + y`."""
    events = []

    def listen(event, seconds, **details):
        if event.startswith("/jax/core/compile"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_nothing_compiles_after_warmup(engine):
    before, device = engine.stats(), engine.executor._device
    compilations = device.count_compilations()
    with compiler_events() as events:
        generate(engine, prompts_of(100, 90, 80, 70, 1), list(map(every_feature, range(5))))
        for count in range(1, 6):
            prompts = prompts_of(*range(count, 12 * count, 12), seed=count)
            generate(engine, prompts, greedy(count, prompt_logprobs=1))
        generate(engine, prompts_of(*[30] * 4), greedy(100))  # they outgrow the pool
        generate(engine, prompts_of(3), greedy(4), ShiftingConstraint())
        assert events == []
        jax.jit(lambda x: x + 1)(0)
        assert events, "the listener hears nothing"
    assert device.count_compilations() == compilations + 1
    assert engine.stats().preemptions > before.preemptions
    assert engine.stats().graph_misses == 0


def test_the_state_is_updated_in_place(engine):
    def state():
        launcher = engine.executor._launcher
        return leaves((launcher.kv, engine.executor._slot_state))

    before = jax.block_until_ready(state())
    addresses = [array.unsafe_buffer_pointer() for array in before]
    generate(engine, prompts_of(70, 3), every_feature(0))
    assert all(array.is_deleted() for array in before)
    assert [array.unsafe_buffer_pointer() for array in state()] == addresses


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_step_holds_a_copy_of_the_kv_cache(tmp_path, dtype):
    """Checks that no executable copies the donated KV cache, which would show as a temporary."""
    model = save_tiny_model(tmp_path, num_hidden_layers=1)
    with open_engine(model, dtype=dtype, num_kv_blocks=4096, **SMALLEST) as engine:
        launcher = engine.executor._launcher
        bodies = [graph for key, graph in launcher._graphs.items() if key.function == "body"]
        (pool,) = launcher.kv
    assert len(bodies) == 2
    for graph in bodies:
        memory = graph.executable.memory_analysis()
        assert memory.alias_size_in_bytes >= pool.nbytes > 20 * memory.temp_size_in_bytes


def test_logprobs_match_transformers(engine, model):
    prompts, reference = prompts_of(200, 1, 17, 32, 33, seed=9), Reference(model)
    generations = generate(engine, prompts, greedy(8, logprobs=3, prompt_logprobs=3))
    assert max(map(reference.largest_error, prompts, generations)) < 2e-4


def test_a_seed_gives_the_tokens_that_it_gives_on_torch(engine, model):
    prompts, params = prompts_of(5, 20, 40), list(map(every_feature, range(3)))
    with open_engine(model, device="portable") as portable:
        expected = [generation.token_ids for generation in generate(portable, prompts, params)]
    assert [generation.token_ids for generation in generate(engine, prompts, params)] == expected


@pytest.mark.parametrize("option", [{"platform": "abacus"}, {"bucket_growth": "1"}])
def test_a_bad_option_is_named(model, option):
    with pytest.raises(ConfigError, match=f"--backend-option {next(iter(option))}"):
        open_engine(model, device="jax", backend_options=option)


@pytest.mark.extended
def test_the_worker_loads_no_torch(tiny_llama):
    flags = ["--max-num-seqs=1", "--max-num-batched-tokens=8", "--num-kv-blocks=16"]
    with run_server(tiny_llama, "--device", "jax", *flags) as server:
        server.client.completions.create(model=str(tiny_llama), prompt=[1, 2], max_tokens=2)
        libraries = " ".join(mapping.path for mapping in server.engine_process.memory_maps())
    assert "jaxlib" in libraries
    assert "libtorch" not in libraries


@pytest.mark.extended
def test_smollm2_matches_transformers():
    text = "A ferrule is a ring of metal that keeps the end of a handle from splitting. " * 3
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids
    flags = ["--max-model-len", "256", "--max-num-seqs", "1", "--max-num-batched-tokens", "32"]
    with run_server(SMOLLM2, "--device", "jax", *flags) as server:
        request = {"model": SMOLLM2, "max_tokens": 16, "temperature": 0, "logprobs": 0}
        (choice,) = server.client.completions.create(prompt=prompt, **request).choices

    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(SMOLLM2), Reference(SMOLLM2)
    output = tokenizer(choice.text).input_ids
    expected = reference.logprobs(prompt + output[:-1])[-16:].max(1)
    assert output == expected.indices.tolist()
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected.values, atol=1e-3)
