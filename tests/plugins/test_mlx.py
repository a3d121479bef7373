"""Tests the MLX plugin, where work is lazy and an array is updated in place only if unshared."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import transformers

from ferrule.backends.sdk import SamplingParams, leaves
from ferrule.core.request import Request
from tests.support.checkpoints import SMOLLM2, save_tiny_model
from tests.support.device_free import ShiftingConstraint
from tests.support.engines import Reference, generate, greedy, open_engine, random_prompts
from tests.support.servers import run_server

mx = pytest.importorskip("mlx.core", reason="MLX has no wheel for this platform")

import ferrule_mlx  # noqa: E402
from ferrule_mlx import MlxBackend, ops  # noqa: E402
from ferrule_mlx.device import MlxDevice  # noqa: E402

pytestmark = pytest.mark.slow

VOCAB_SIZE = 64
SIZES = {"device": "mlx", "max_num_seqs": 4, "max_num_batched_tokens": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


@pytest.fixture(scope="module", autouse=True)
def own_kernel_cache(tmp_path_factory):
    """Gives MLX an empty kernel cache, and precompiles the header that takes g++ longest."""
    cache, include = tmp_path_factory.mktemp("kernels"), Path(mx.__file__).with_name("include")
    header = Path("mlx/backend/cpu/compiled_preamble.h")
    (cache / header.parent).mkdir(parents=True)
    command = ["g++", "-std=c++17", "-O3", "-fPIC", f"-I{include}", "-xc++-header"]
    subprocess.run([*command, include / header, "-o", cache / f"{header}.gch"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLX_CPU_CACHE_DIR", str(cache))
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-qwen3")
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 1024}
    return save_tiny_model(folder, "qwen3", **sizes, **WINDOW)


@pytest.fixture(scope="module")
def engine(model):
    with open_engine(model, **SIZES) as engine:
        yield engine


def prompts_of(*lengths, seed=0):
    return random_prompts(*lengths, vocab_size=VOCAB_SIZE, seed=seed)


def every_feature(seed):
    filters = {"top_k": 30, "top_p": 0.9, "min_p": 0.01}
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {5: 2}}
    return SamplingParams(
        seed=seed, max_tokens=20, min_tokens=20, logprobs=2, **filters, **penalties
    )


def largest_error(engine, model, prompts):
    generations = generate(engine, prompts, greedy(8, logprobs=3, prompt_logprobs=3))
    return max(map(Reference(model).largest_error, prompts, generations))


def test_logprobs_match_transformers(engine, model):
    """The first prompt outgrows a bucket's block table while it decodes."""
    assert largest_error(engine, model, prompts_of(252, 1, 17, 32, 33, 600)) < 2e-4


def test_a_decode_step_with_too_many_keys_runs_eagerly(model, monkeypatch):
    monkeypatch.setattr(ferrule_mlx, "MAX_KEYS", 256)
    monkeypatch.setattr(ops, "MAX_KEYS", 256)
    with open_engine(model, **SIZES) as engine:
        assert [bucket.tokens for bucket in engine.executor._buckets] == [1]
        assert largest_error(engine, model, prompts_of(252, 5)) < 2e-4


@pytest.mark.extended
@pytest.mark.parametrize("family", ["mixtral", "gemma2"])
def test_experts_and_the_softcap_fallback_match_transformers(tmp_path, family):
    model = save_tiny_model(tmp_path, family, vocab_size=VOCAB_SIZE)
    with open_engine(model, **SIZES) as engine:
        assert largest_error(engine, model, prompts_of(70, 3)) < 2e-4


def test_a_seed_gives_the_tokens_that_it_gives_on_torch(engine, model):
    prompts, params = prompts_of(5, 20, 40), list(map(every_feature, range(3)))
    with open_engine(model, device="portable") as portable:
        expected = [generation.token_ids for generation in generate(portable, prompts, params)]
    assert [generation.token_ids for generation in generate(engine, prompts, params)] == expected


def test_decode_steps_are_replayed_and_never_traced_again(engine, monkeypatch):
    attend, eager_rows = ops.MlxAttention.attend, []

    def record(self, q, *arguments):
        eager_rows.append(len(q))
        return attend(self, q, *arguments)

    monkeypatch.setattr(ops.MlxAttention, "attend", record)
    for count in range(1, 5):
        generate(
            engine, prompts_of(*[7] * count, seed=count), list(map(every_feature, range(count)))
        )
    generate(engine, prompts_of(9), greedy(4), ShiftingConstraint())
    generate(engine, prompts_of(32 * 8 - 2, seed=6), greedy(4))  # into a wider block table
    assert set(eager_rows) == {7, 14, 21, 28, 9, 32, 30}


def test_the_sampler_sorts_only_for_a_filter(engine, monkeypatch):
    sort, sorts = mx.sort, []
    monkeypatch.setattr(mx, "sort", lambda x, axis: sorts.append(x.shape) or sort(x, axis))
    generate(engine, prompts_of(3, 4), [greedy(3), SamplingParams(max_tokens=3)])
    assert sorts == []
    generate(engine, prompts_of(3), SamplingParams(max_tokens=3, min_tokens=3, top_p=0.5))
    assert sorts == [(1, VOCAB_SIZE)] * 3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"enforce_eager": True}),
        pytest.param("gemma2", {}, marks=pytest.mark.extended),
    ],
)
def test_no_step_copies_the_kv_cache(tmp_path, family, options):
    model = save_tiny_model(tmp_path, family, vocab_size=VOCAB_SIZE)
    with open_engine(model, num_kv_blocks=2**14, **SIZES, **options) as engine:
        assert engine.settings.overlap
        held = engine.executor.device.memory().held
        mx.reset_peak_memory()
        generate(engine, prompts_of(100, 3, 40), every_feature(0))
        generate(engine, prompts_of(70), greedy(8, prompt_logprobs=1), ShiftingConstraint())
        smallest = min(array.nbytes for array in leaves(engine.executor._launcher.kv))
        assert mx.get_peak_memory() - held < smallest / 2


def test_a_table_that_running_work_reads_is_not_copied():
    device = MlxDevice()
    table, row = device.zeros((2**16, 256), "float32"), mx.zeros(1, mx.int32)
    held = device.memory().held
    mx.reset_peak_memory()
    for _ in range(3):
        device.runtime.scatter(table, (row,), mx.ones(256))
        slow = mx.ones((256, 256)) @ mx.ones((256, 256))
        device.download(table[slow[0, :1].astype(mx.int32)])
    assert mx.get_peak_memory() - held < table.nbytes / 2


def test_prompt_chunks_are_launched_though_nothing_is_downloaded(engine):
    pending, sizes = engine.executor.device.runtime.pending, []
    engine.add(Request(-1, prompts_of(6 * 32 + 1, seed=5)[0], greedy(1)))
    while engine.has_work:
        engine.step()
        sizes.append(len(pending))
    assert max(sizes) == 2 * len(engine.executor._model.attentions)  # one step's keys and values


def test_a_strided_bfloat16_array_downloads():
    device = MlxDevice()
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    downloaded = device.download(device.store(values, "bfloat16").T[1:, ::2]).wait()
    assert downloaded.dtype.name == "bfloat16"
    np.testing.assert_array_equal(downloaded.astype(np.float32), values.T[1:, ::2])


def test_memory_is_within_the_recommended_working_set(monkeypatch):
    info = {"device_name": "Apple M1", "max_recommended_working_set_size": 2**30}
    monkeypatch.setattr(mx, "device_info", lambda: info)
    limits = [123]
    monkeypatch.setattr(mx, "set_wired_limit", lambda new: limits.append(new) or limits[-2])
    mx.set_cache_limit(2**29)
    with closing(MlxDevice()) as device:
        reading = device.memory()
    assert reading.total == 2**30
    assert reading.free <= 2**30 - reading.held
    assert limits == [123, 2**30, 123]
    assert mx.set_cache_limit(2**29) == 2**29


def test_without_mlx_the_probe_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx", None)
    probe = MlxBackend.probe()
    assert not probe.available
    assert "install mlx" in probe.detail


@pytest.mark.extended
def test_the_worker_loads_no_torch_and_builds_no_kernel_while_serving(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLX_CPU_CACHE_DIR", str(tmp_path))
    flags = ["--device=mlx", "--max-num-seqs=2"]
    with run_server(tiny_llama, *flags) as server:
        kernels = set(tmp_path.glob("*.so"))
        for prompt in [[1]], [[1, 2], [3] * 40], [[4] * 3] * 3:
            request = {"model": str(tiny_llama), "prompt": prompt, "max_tokens": 8}
            server.client.completions.create(**request, temperature=0)
            server.client.completions.create(**request, top_p=0.5, logprobs=2, echo=True)
        libraries = " ".join(mapping.path for mapping in server.engine_process.memory_maps())
    assert set(tmp_path.glob("*.so")) == kernels != set()
    assert "libmlx" in libraries
    assert "libtorch" not in libraries


@pytest.mark.extended
def test_smollm2_matches_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    text = "A ferrule is a ring of metal that keeps the end of a handle from splitting. " * 3
    prompt = tokenizer(text).input_ids
    flags = ["--max-model-len=256", "--max-num-seqs=1", "--max-num-batched-tokens=32"]
    with run_server(SMOLLM2, "--device=mlx", "--dtype=float32", *flags) as server:
        request = {"model": SMOLLM2, "max_tokens": 16, "temperature": 0, "logprobs": 0}
        (choice,) = server.client.completions.create(prompt=prompt, **request).choices

    output = tokenizer(choice.text).input_ids
    expected = Reference(SMOLLM2).logprobs(prompt + output[:-1])[-16:].max(1)
    assert output == expected.indices.tolist()
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected.values, atol=1e-3)
