"""Tests that a config is checked against its backend, and how the engine starts."""

import logging
import subprocess
import sys

import pytest

from ferrule.core.contract.backend import Defaults, Settings
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.limits import StepLimits
from tests.support.device_free import (
    SPEC,
    VOCAB_SIZE,
    DeviceFreeBackend,
    DeviceFreeExecutor,
    device_free_config,
    start_device_free,
)


class OverlappingBackend(DeviceFreeBackend):
    def defaults(self):
        return Defaults(overlap=True)


def settings_of(backend=DeviceFreeBackend, **options):
    return backend(device_free_config(**options)).settings


@pytest.fixture
def closed(monkeypatch):
    executors = []
    monkeypatch.setattr(DeviceFreeExecutor, "close", lambda executor: executors.append(executor))
    return executors


def test_open_options_take_the_backends_defaults():
    assert settings_of() == Settings(
        limits=StepLimits(max_tokens=2048, max_sequences=128),
        block_size=16,
        max_model_len=SPEC.max_length,
        max_logprobs=20,
        overlap=False,
    )


def test_defaults_and_choices_stay_within_the_hardware():
    hardware = {"max_tokens": 64, "max_sequences": 8, "max_prefills": 1, "mixed_phases": False}
    limits = settings_of(backend_options=hardware, max_num_seqs=3).limits
    assert limits == StepLimits(**hardware | {"max_sequences": 3})
    assert settings_of(max_logprobs=1000).max_logprobs == VOCAB_SIZE
    assert settings_of(max_num_batched_tokens=5).limits.capacity == 5


def test_overlap_follows_the_user_then_the_default_where_the_device_can():
    assert settings_of(async_scheduling=True).overlap
    assert settings_of(OverlappingBackend).overlap
    assert not settings_of(OverlappingBackend, async_scheduling=False).overlap
    assert not settings_of(OverlappingBackend, backend_options={"can_overlap": False}).overlap


@pytest.mark.parametrize(
    ("options", "hardware", "message"),
    [
        ({"dtype": "float16"}, {}, "--dtype float16: .* supports float32"),
        ({"async_scheduling": True}, {"can_overlap": False}, "--async-scheduling"),
        ({"max_model_len": 513}, {}, "--max-model-len 513 .* 512"),
        ({"max_num_seqs": 9}, {"max_sequences": 8}, "--max-num-seqs 9: .* at most 8"),
        ({"max_num_batched_tokens": 9}, {"max_tokens": 8}, "tokens 9: .* at most 8"),
        ({"max_num_batched_tokens": 7}, {"chunk_alignment": 8}, "tokens 7: .* at least 8"),
        ({}, {"threads": 2}, "--backend-option threads: not a known option .*max_prefills"),
        ({}, {"max_tokens": "many"}, "--backend-option max_tokens: "),
    ],
)
def test_what_the_backend_cannot_do_is_refused_with_the_flag(options, hardware, message):
    with pytest.raises(ConfigError, match=message):
        start_device_free(backend_options=hardware, **options)


@pytest.mark.parametrize(
    "limit", ["max_tokens", "max_sequences", "max_prefills", "chunk_alignment"]
)
def test_a_step_limit_that_allows_no_step_is_refused(limit):
    with pytest.raises(BackendError, match=limit):
        start_device_free(backend_options={limit: 0})


def test_start_up_runs_in_order_and_reports(caplog):
    caplog.set_level(logging.INFO, "ferrule")
    engine = start_device_free(num_kv_blocks=40)
    assert engine.executor.calls == ["load", "plan_memory", "allocate", "warm_up"]
    assert engine.stats().num_blocks == engine.executor.num_blocks == 40
    assert "in 40 blocks of 16 tokens" in caplog.text
    assert "lowered" not in caplog.text


def test_an_open_length_is_lowered_to_fit_the_pool(caplog):
    engine = start_device_free(num_kv_blocks=3)
    assert engine.settings.max_model_len == engine.executor.max_model_len == 48
    assert engine.request_limits.max_model_len == 48
    assert "lowered from 512 to 48" in caplog.text


def test_a_pool_of_exactly_one_sequence_is_enough():
    assert start_device_free(num_kv_blocks=3, max_model_len=48).settings.max_model_len == 48


@pytest.mark.parametrize(
    "options",
    [
        {"num_kv_blocks": 3, "max_model_len": 49},
        {"num_kv_blocks": 1, "block_size": 1},
        {"kv_cache_memory_bytes": 1},
    ],
)
def test_a_pool_too_small_is_an_error_that_names_the_flags(options, closed):
    with pytest.raises(ConfigError, match=r"too small.*--max-model-len.*--num-kv-blocks"):
        start_device_free(**options)
    assert [executor.calls for executor in closed] == [["load", "plan_memory"]]


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["load", "plan_memory", "allocate", "warm_up", "describe"])
def test_the_executor_is_closed_when_start_up_fails(stage, failure, closed, monkeypatch):
    def fail(*_):
        raise failure

    monkeypatch.setattr(DeviceFreeExecutor, stage, fail)
    with pytest.raises(failure):
        start_device_free()
    assert len(closed) == 1


def test_the_core_imports_no_device_runtime():
    script = "import sys, ferrule.core.startup; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"torch", "triton", "transformers", "jax"}.isdisjoint(modules)
