"""Tests the self-check with broken ops and graphs, in a plugin that turns it on."""

import json
import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ferrule.backends import sdk
from ferrule.backends.portable import experts, latent, ops, optional, recurrent, sampler, slot_rows
from ferrule.backends.portable.attention import PortableAttention, StaticAttention
from ferrule.backends.runner import source_digest
from ferrule.backends.runner.self_check import verdicts
from ferrule.backends.runner.self_check.ops import TRIALS
from ferrule.core.contract.fused import ComposedGatedMLP
from tests.conformance import faults
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, generate, greedy, open_engine, random_prompts

PORTABLE = [*ops.OPS, *optional.OPS, *experts.OPS, *sampler.OPS, *slot_rows.OPS, PortableAttention]
PORTABLE += [*latent.OPS, *recurrent.OPS]
SLOW = pytest.mark.slow, pytest.mark.extended


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    return tmp_path / "self-check"


class Checked(faults.SoundBackend):
    """A correct backend with the self-check turned on."""

    def self_checks(self):
        return True


def start(model, *own_ops, backend=Checked, max_model_len=64, flags=None, **members):
    backend = type("Backend", (backend,), {"own_ops": own_ops, "__module__": __name__} | members)
    options = {"device": faults.NAME, "max_num_seqs": 3, "max_model_len": max_model_len}
    return open_engine(model, faults.plugins_with(backend), **options | (flags or {}))


def assert_matches_reference(engine, model):
    prompts, reference = random_prompts(21, 3), Reference(model)
    for prompt, generation in zip(
        prompts, generate(engine, prompts, greedy(3, logprobs=1)), strict=True
    ):
        assert reference.largest_error(prompt, generation) < 2e-4


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def corrupted(op):
    """Returns a subclass of an op that gets the first value of its first result wrong."""

    class Corrupted(op):
        def __call__(self, *arguments):
            results = super().__call__(*arguments)
            first = sdk.leaves(results)[0]
            first[(0,) * first.ndim] += 3
            return results

    return Corrupted


class LeavesTheLastRow(ops.PortableRMSNorm):
    """A norm that leaves its last row unwritten, which shows only if new memory is poisoned."""

    def __call__(self, weight, x):
        right = super().__call__(weight, x)
        out = torch.empty_like(right)
        out[:-1] = right[:-1]
        out[-1] = out[-1].where(out[-1].isnan(), right[-1])
        return out


class WrongForOneRow(ops.PortableLinear):
    """A linear op that is wrong only for a single row."""

    def __call__(self, params, x):
        return super().__call__(params, x * (1 + (len(x) == 1)))


class WrongAtTheMlpsWidth(ops.PortableGatedActivation):
    """An activation that is wrong only at the test model's intermediate size."""

    def __call__(self, gate, up):
        return super().__call__(gate, up) * (1 + (gate.shape[1] == 104))


class WrongForSlices(ops.PortableGatedActivation):
    """An activation that is wrong only for inputs that are not contiguous."""

    def __call__(self, gate, up):
        return super().__call__(gate, up) * (2 - gate.is_contiguous())


class IgnoresAnExtra(PortableAttention):
    """An attention op that ignores the field of its spec that `ignored` names."""

    def __init__(self, spec, ops):
        super().__init__(spec, ops)
        self.whole_spec = spec

    def attend(self, *arguments):
        self.spec = replace(self.whole_spec, **{self.ignored: None})
        try:
            return super().attend(*arguments)
        finally:
            self.spec = self.whole_spec


class CorruptsTheNextLayersMeta(PortableAttention):
    """An attention op that overwrites the metadata that later layers need."""

    def attend(self, q, k, v, kv, meta):
        results = super().attend(q, k, v, kv, meta)
        meta.block_tables.zero_()
        return results


class DoesNotCompile(ops.PortableAdd):
    """An op that raises on every call, as a failed compilation does."""

    def __call__(self, x, y):
        raise OSError("no space left\non the device")


def test_every_kind_of_op_has_a_trial():
    exported = (getattr(sdk, name) for name in sdk.__all__)
    assert {each.kind for each in exported if hasattr(each, "kind")} == set(TRIALS)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        "gpt2",
        *(
            pytest.param(each, marks=SLOW)
            for each in ("nemotron_h", "glm4_moe_lite", "gemma4_text")
        ),
    ],
)
def test_correct_ops_pass_and_corrupted_ones_are_all_skipped(tmp_path, caplog, family):
    model = save_tiny_model(tmp_path / "model", family)
    with start(model, *PORTABLE) as engine:
        assert "portable" not in engine.executor.describe()["ops"]
    assert warnings(caplog) == []
    with start(model, *map(corrupted, PORTABLE)) as engine:
        assert faults.NAME not in engine.executor.describe()["ops"]
        assert_matches_reference(engine, model)


@pytest.mark.parametrize(
    "op", [LeavesTheLastRow, WrongForOneRow, WrongAtTheMlpsWidth, CorruptsTheNextLayersMeta]
)
def test_the_log_names_the_op_and_the_verdict_is_kept(tiny_llama, caplog, cache, op):
    for tried in (True, False):
        caplog.clear()
        with start(tiny_llama, op) as engine:
            assert engine.executor.describe()["self-check"].startswith("0 tried") != tried
            assert_matches_reference(engine, tiny_llama)
        assert warnings(caplog)[0].startswith(
            f"{op.kind} falls back to portable (faulty: it failed the self-check: "
        )
        assert f"delete {cache}" in warnings(caplog)[0]
    assert {json.loads(path.read_text())["version"] for path in cache.iterdir()} == {1}


def test_a_composite_is_checked_once_a_fused_op_of_its_kind_has_failed(tiny_llama):
    class Fused(ComposedGatedMLP):
        composite = False

    with pytest.raises(sdk.BackendError, match="composed: it failed the self-check"):
        start(tiny_llama, WrongForSlices, Fused)


@pytest.mark.parametrize("ignored", ["window", "softcap"])
def test_a_real_window_and_cap_take_effect(tmp_path, ignored):
    sizes = {
        "sliding_window": 2200,
        "attn_logit_softcapping": 50.0,
        "max_position_embeddings": 2400,
    }
    model = save_tiny_model(tmp_path / "model", "gemma2", num_hidden_layers=1, **sizes)
    broken = type("Broken", (IgnoresAnExtra,), {"ignored": ignored})
    with start(model, broken, max_model_len=2400) as engine:
        assert faults.NAME not in engine.executor.describe()["ops"]


def test_an_op_that_raises_is_skipped_and_tried_again(tiny_llama, caplog):
    for tried in (2, 1):
        with start(tiny_llama, DoesNotCompile) as engine:
            assert engine.executor.describe()["self-check"].startswith(f"{tried} tried")
    assert "self-check: OSError: no space left on the device)" in warnings(caplog)[-1]


class DequantizingLinear(ops.PortableLinear):
    """A linear op for quantised matrices, which rounds its inputs to E4M3 where it may."""

    format_features = frozenset({"int4", "zeros", "fp8"})

    def pack(self, weights, biases=()):
        return super().pack([matrix.dequantize() for matrix in weights], biases)

    def __call__(self, params, x):
        if self.spec.formats[0].fp8_inputs:
            scales = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
            x = (x / scales).to(torch.float8_e4m3fn).float() * scales
        return super().__call__(params, x)


class TakesTheNextRowsScales(DequantizingLinear):
    def pack(self, weights, biases=()):
        shifted = [replace(each, scales=np.roll(each.scales, 1, 0)) for each in weights]
        return super().pack(shifted, biases)


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_a_quantised_op_is_compared_on_its_dequantised_weights(tiny_llama, caplog, quantization):
    flags = {"quantization": quantization}
    with start(tiny_llama, DequantizingLinear, flags=flags) as engine:
        assert engine.executor.describe()["self-check"].endswith(" 0 failed")
    assert warnings(caplog) == []
    with pytest.raises(sdk.ConfigError, match=r"no kernel .* failed the self-check"):
        start(tiny_llama, TakesTheNextRowsScales, flags=flags)


@pytest.mark.parametrize("is_sound", [True, False])
def test_an_fp8_kv_cache_is_compared_with_one_of_floats(tiny_llama, is_sound):
    op = PortableAttention if is_sound else corrupted(PortableAttention)
    with start(tiny_llama, op, flags={"kv_cache_dtype": "fp8"}) as engine:
        assert (f"{faults.NAME} (attention)" in engine.executor.describe()["ops"]) == is_sound


def test_what_a_verdict_depends_on(tiny_llama, cache, monkeypatch):
    def is_tried():
        with start(tiny_llama, ops.PortableRope) as engine:
            return not engine.executor.describe()["self-check"].startswith("0 tried")

    assert [is_tried(), is_tried()] == [True, False]
    monkeypatch.setattr(torch, "__version__", "9")
    assert [is_tried(), is_tried()] == [True, False]
    for path in cache.iterdir():
        path.write_bytes(b'\xff{"version": 1')
    assert [is_tried(), is_tried()] == [True, False]


def test_a_kernel_in_another_file_of_the_package_counts_as_source(tmp_path, monkeypatch):
    (package := tmp_path / "vendor_ops").mkdir()
    (package / "__init__.py").write_text("class Mine: pass")
    monkeypatch.syspath_prepend(tmp_path)
    path = partial(verdicts.verdict_path, tmp_path, "subject", __import__("vendor_ops").Mine)
    before = path()
    (package / "kernel.cu").write_text("// changed")
    source_digest._digest.cache_clear()
    assert path() != before


def test_a_cache_that_cannot_be_written_costs_one_warning(tiny_llama, cache, caplog):
    cache.write_text("")
    with start(tiny_llama, ops.PortableRope) as engine:
        assert_matches_reference(engine, tiny_llama)
    assert [text.partition(" to ")[0] for text in warnings(caplog)] == [
        "the self-check cannot write"
    ]


def test_a_graph_that_replays_stale_inputs_is_not_used(tiny_llama, caplog):
    class Stale(faults.StaticGraph):
        def refresh(self, inputs, live_rows):
            if self.key.function != "body":
                super().refresh(inputs, live_rows)

    class Capturer(faults.StaticCapturer):
        graph_class, captures = Stale, 0

        def capture(self, *arguments):
            Capturer.captures += 1
            return super().capture(*arguments)

    for captures in (True, False):
        Capturer.captures = 0
        caplog.clear()
        with start(tiny_llama, capturer_class=Capturer) as engine:
            assert_matches_reference(engine, tiny_llama)
            assert (engine.stats().graph_replays, Capturer.captures > 0) == (0, captures)
        assert warnings(caplog)[0].startswith("no graph is replayed: it failed the self-check")


def test_correct_graphs_are_used(tiny_llama):
    with start(tiny_llama) as engine:
        assert_matches_reference(engine, tiny_llama)
        assert engine.stats().graph_replays > 0


def test_steps_keep_to_the_limits(tiny_llama):
    limits = sdk.StepLimits(max_tokens=20, max_prefills=1, chunk_alignment=8, mixed_phases=False)

    class Strict(PortableAttention):
        def prepare(self, batch):
            assert batch.shape.tokens <= 20
            if not batch.shape.decode_only and len(batch.layout.lengths):
                assert (len(batch.layout.lengths), batch.layout.positions[0] % 8) == (1, 0)
            return super().prepare(batch)

    with start(tiny_llama, Strict, step_limits=lambda self: limits) as engine:
        assert f"{faults.NAME} (attention)" in engine.executor.describe()["ops"]


@pytest.mark.slow
@pytest.mark.extended
def test_another_runtime_is_checked_against_the_host(tiny_llama):
    from ferrule_jax.backend import JaxBackend

    class CheckedJax(JaxBackend):
        name = faults.NAME
        own_ops = (ops.PortableRMSNorm, StaticAttention, *sampler.OPS)

        def self_checks(self):
            return True

    options = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 16}
    with open_engine(
        tiny_llama, faults.plugins_with(CheckedJax), device=faults.NAME, **options
    ) as engine:
        report = engine.executor.describe()["self-check"]
    assert report.endswith(" 0 failed")
    assert int(report.partition(" ")[0]) == 6
