"""The report says which of a plugin's own ops were proved, and one that never ran is a failure."""

import json
from abc import abstractmethod
from dataclasses import replace

import pytest
import torch

from ferrule.backends.portable.ops import PortableLinear, PortableRMSNorm
from ferrule.backends.runner import model_runner
from ferrule.backends.sdk import Add, Op, Plugins, Precision, hookimpl
from ferrule.conformance import OpStatus, Status, Suite, run_conformance
from ferrule.conformance.testing import conformance_tests
from tests.conformance import norm_for_ranks
from tests.conformance.faults import NAME, SoundBackend
from tests.conformance.plain_attention import PlainAttention
from tests.support.cli import run_cli

LAST = "coverage.own-ops"


class AcmeAdd(Add):
    name = "acme"

    def __call__(self, x, y):
        return x + y


class AcmeAttention(PlainAttention):
    name = "acme"


class RefusesEverything(AcmeAttention):
    @classmethod
    def why_unsupported(cls, spec, ops):
        return "no driver"


def plugins_offering(*ops, backend=SoundBackend, models=None):
    """Returns the installed plugins and one more. With no backend, it only brings ops."""

    class Plugin:
        @hookimpl
        def ferrule_register_backends(self):
            return [backend] if backend else []

        @hookimpl
        def ferrule_register_ops(self, backend):
            return [op for op in ops if getattr(op, "is_offered", bool)(backend)]

        @hookimpl
        def ferrule_register_models(self):
            return models or {}

    plugins = Plugins.discover()
    plugins.add("acme", Plugin())
    return plugins


def run(ops, only, profile="small", backend=SoundBackend, models=None, **options):
    plugins = plugins_offering(*ops, backend=backend, models=models)
    device = NAME if backend else "portable"
    return run_conformance(device, plugins=plugins, only=only, profile=profile, **options)


def statuses(report):
    return {op.implementation: op.status for op in report.ops}


def test_an_attention_that_refuses_every_spec_fails_the_command(tmp_path, monkeypatch):
    plugins, path = plugins_offering(RefusesEverything, AcmeAdd), tmp_path / "report.json"
    monkeypatch.setattr(Plugins, "discover", lambda: plugins)
    flags = "--profile=small", "--only=attention.causal", "--only=ops.add"
    done = run_cli("conformance", "--device", NAME, *flags, "--report", path)
    assert done.exit_code == 1
    assert "own ops (cases): 1 of 2 proved" in done.output
    assert "ran on fallbacks:\n  portable: attention\n" in done.output
    report = json.loads(path.read_text())
    _, causal, last = report["results"]
    assert causal["detail"].endswith(" on portable (a fallback)")
    assert (last["name"], last["status"], report["version"]) == (LAST, "failed", 1)
    assert '"no driver"' in last["failure"]["actual"]
    attention, add = report["ops"]
    assert (attention["status"], attention["cases"]) == ("never ran", 0)
    assert attention["refusals"][0]["reason"] == "no driver"
    assert (add["status"], add["checks"], add["plugin"]) == ("proved", ["ops.add"], "acme")
    assert report["fallbacks"] == {"attention": ["portable"]}


class ServesBFloat16(SoundBackend):
    def precision(self):
        dtype = self.config.spec.dtype if self.config.dtype == "auto" else self.config.dtype
        return Precision(dtype, dtype, dtype)


@pytest.mark.parametrize(
    ("takes", "models"),
    [
        (lambda spec, ops: spec.num_heads < 32, "Llama-3.2-1B, Llama-3.1-8B"),
        (lambda spec, ops: ops.precision.kv == "float32", "Llama-3.2-1B, Llama-3.1-8B"),
        (lambda spec, ops: spec.head_size == 64, "Llama-3.1-8B"),
        (lambda spec, ops: True, None),
    ],
)
def test_a_proved_op_that_would_not_serve_a_real_model_is_named(takes, models):
    class Narrow(AcmeAttention):
        @classmethod
        def why_unsupported(cls, spec, ops):
            return None if takes(spec, ops) else "no"

    report = run([Narrow], "attention.causal", backend=ServesBFloat16)
    assert statuses(report) == {"Narrow": "proved"}
    line = f"\n  {models}: attention falls back to portable (acme: no)\n"
    assert (line if models else "no own op refuses Llama-3.2-1B or") in report.summary()


def test_a_named_attention_that_a_real_model_could_not_start_with_is_named():
    class Narrow(AcmeAttention):
        @classmethod
        def why_unsupported(cls, spec, ops):
            return None if spec.head_size == 64 else "no"

    report = run([Narrow], "attention.causal", attention_backend="acme")
    small, (large,) = json.loads(report.to_json())["real_models"].values()
    assert (report.passed, small) == (True, [])
    assert large.startswith("start-up would fail: this device has no attention op")


def test_the_summary_tells_when_no_op_is_offered_and_when_one_is_named_portable():
    class ForAnotherDevice(AcmeAdd):
        is_offered = staticmethod(lambda backend: backend.name == "acem")

    class Copied(AcmeAdd):
        name = "portable"

    assert f"no plugin offers any for {NAME}" in run([ForAnotherDevice], "ops.add").summary()
    assert "\n  acme's portable: add (" in run([Copied], "ops.add").summary()


def test_only_ops_whose_checks_were_selected_are_judged(monkeypatch):
    logged = []
    monkeypatch.setattr(model_runner.logger, "callHandlers", logged.append)
    report = run([RefusesEverything, AcmeAdd], ["ops.add", "engine.llama.chunking"])
    assert report.passed
    assert "falls back" not in str([record.getMessage() for record in logged])
    assert "attention falls back to portable (acme: no driver)" in report.summary()
    assert statuses(report) == {"RefusesEverything": "not selected", "AcmeAdd": "proved"}
    assert LAST not in [result.name for result in report.results]


def test_a_plugin_that_only_brings_ops_is_judged_but_not_one_that_waits_to_be_named():
    class OnRequest(RefusesEverything):
        name, priority = "on-request", -200

    report = run([RefusesEverything, OnRequest], "attention.causal", backend=None)
    assert statuses(report) == {"RefusesEverything": "never ran"}
    report = run([AcmeAttention, OnRequest], "attention.causal", attention_backend="on-request")
    assert statuses(report) == {"OnRequest": "never ran"}


def test_cases_on_a_fallback_are_not_the_vendors_even_if_it_made_their_inputs():
    class OnlyWithBias(PortableLinear):
        name, priority = "acme", 0

        @classmethod
        def why_unsupported(cls, spec, ops):
            return None if spec.bias else "it needs a bias"

    report = run([OnlyWithBias], "ops.linear")
    (op,) = report.ops
    parts = report["ops.linear"].detail.replace(" cases", "").replace(" case", "").split(", ")
    counts = {name: int(count) for count, name in (part.split(" on ") for part in parts)}
    assert counts.keys() == {"acme", "portable (a fallback)"}
    assert op.cases == counts["acme"]
    assert "it needs a bias" in report.summary()


def test_an_op_that_only_prepares_inputs_is_not_proved():
    class OnlyForGuards(PortableLinear):
        name, priority = "acme", 0

    assert statuses(run([OnlyForGuards], "ops.add")) == {"OnlyForGuards": "not selected"}


def test_a_missing_extra_is_listed_and_is_no_failure():
    class NoSoftcap(AcmeAttention):
        extras = frozenset()

    report = run([NoSoftcap], "attention.softcap")
    assert report.passed, report.summary()
    assert report.ops[0].refusals[0].reason == "it has no softcap"


@pytest.mark.parametrize("priority", [0, -5, -200])
def test_a_shadowed_sibling_with_the_same_name_is_tried_too(priority):
    class Cautious(AcmeAdd):
        pass

    class WrongAndCautious(AcmeAdd):
        def __call__(self, x, y):
            return x - y

    Cautious.priority = WrongAndCautious.priority = priority
    report = run([AcmeAdd, Cautious], "ops.add")
    assert report.passed, report.summary()
    assert [(op.status, bool(op.detail)) for op in report.ops] == [
        (OpStatus.PROVED, False),
        (OpStatus.PROVED, True),
    ]
    report = run([AcmeAdd, WrongAndCautious], "ops.add")
    assert statuses(report) == {"AcmeAdd": "proved", "WrongAndCautious": "failed"}
    assert report[LAST].failure.case.startswith("ops.add, with acme add put first; dtype")


def test_a_call_through_a_subclass_does_not_prove_its_base():
    class Base(AcmeAdd):
        @classmethod
        def why_unsupported(cls, spec, ops):
            return "retired" if cls.name == "acme" else None

    class Derived(Base):
        name = "newer"

    assert statuses(run([Base, Derived], "ops.add")) == {"Base": "never ran", "Derived": "proved"}


class Quantizing(SoundBackend):
    def capabilities(self):
        return replace(super().capabilities(), quantizations=("int8",))


@pytest.mark.parametrize(
    ("takes", "how"),
    [
        (lambda spec, ops: ops.precision.activations == "float16", "--dtype float16"),
        (lambda spec, ops: ops.precision.quantization == "int8", "--quantization int8"),
        (lambda spec, ops: spec.size == 1152, "the full profile's ops.rms-norm"),
    ],
)
def test_an_op_that_the_small_profile_would_miss_is_reached(takes, how):
    class Narrow(PortableRMSNorm):
        name, priority = "acme", 0

        @classmethod
        def why_unsupported(cls, spec, ops):
            return None if takes(spec, ops) else "not this one"

    report = run([Narrow], "ops.rms-norm", backend=Quantizing)
    assert report.passed, report.summary()
    assert report.ops[0].status is OpStatus.PROVED
    assert how in report.ops[0].detail


def test_an_attention_for_another_block_size_is_reached_if_a_sibling_takes_the_default():
    class Wide(AcmeAttention):
        block_sizes = (32,)

    report = run([Wide, AcmeAttention], "attention.causal")
    assert report.ops[0].detail.endswith("--block-size 32"), report.summary()
    assert (
        "--block-size 16 is not supported" in run([Wide], "attention.causal")[LAST].failure.actual
    )


def test_an_op_for_tensor_parallelism_is_unproved_where_no_ranks_ran():
    class WithRanks(AcmeAdd):
        @classmethod
        def why_unsupported(cls, spec, ops):
            return None if ops.collectives else "one rank"

    report = run([WithRanks], "ops.add")
    assert report.passed
    assert "unproved: acme add: it needs tensor parallelism" in report.summary()


def test_an_op_that_fails_its_check_is_not_reported_twice():
    class Subtracts(AcmeAdd):
        def __call__(self, x, y):
            return x - y

    report = run([Subtracts], ["ops.add", LAST])
    assert [result.status for result in report.results] == [Status.FAILED, Status.NOT_RUN]
    assert report.ops[0].detail == "it failed ops.add"
    assert len(report.failures[0].failure.likely_cause) > 100
    assert max(map(len, report.summary().splitlines())) <= 100
    assert run([Subtracts], LAST)[LAST].failure.case.startswith("ops.add; dtype")


@pytest.mark.parametrize(
    ("op", "status"), [(AcmeAttention, "passed"), (RefusesEverything, "failed")]
)
def test_the_last_check_may_run_alone_or_first(op, status):
    only = "attention.causal"
    with Suite(NAME, plugins=plugins_offering(op), profile="small") as suite:
        assert suite.run_check(LAST, only).status == status
    (mark,) = conformance_tests(NAME, only=only).test_check.pytestmark
    assert mark.args[1] == [only, LAST]


class Scale(Op):
    """A kind of op that only this plugin's model knows."""

    kind = "scale"

    @abstractmethod
    def __call__(self, x): ...


class AcmeScale(Scale):
    name = "acme"

    def __call__(self, x):
        return torch.clone(x)


def scaled_llama(*, calls=True, architecture="LlamaForCausalLM"):
    class Scaled(Plugins.discover().model(architecture)):
        def __init__(self, spec, ops, settings):
            super().__init__(spec, ops, settings)
            self.own_scale = ops.get(Scale)

        def logits(self, params, hidden):
            return super().logits(params, self.own_scale(hidden) if calls else hidden)

    return Scaled


def test_a_plugins_own_kind_is_proved_by_the_engine_checks_that_call_it():
    class Doubles(AcmeScale):
        priority = -1

        def __call__(self, x):
            return 2 * x

    models, only = {"LlamaForCausalLM": scaled_llama()}, "engine.llama.chunking"
    (op,) = run([AcmeScale], only, models=models).ops
    assert (op.status, op.checks) == (OpStatus.PROVED, (only,))
    (op,) = run([AcmeScale], "engine.pool-size", models=models).ops
    assert op.status is OpStatus.NOT_SELECTED
    report = run([AcmeScale, Doubles], only, models=models)
    assert statuses(report) == {"AcmeScale": "proved", "Doubles": "failed"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("architecture", "status"), [("LlamaForCausalLM", "never ran"), ("AcmeForCausalLM", "unproved")]
)
def test_a_kind_that_no_model_called_fails_unless_its_model_was_left_out(architecture, status):
    (op,) = run([AcmeScale], "engine", models={architecture: scaled_llama(calls=False)}).ops
    assert op.status == status, op.detail


@pytest.mark.slow
def test_a_kind_that_only_a_family_of_the_full_profile_uses_is_reached():
    models = {"MistralForCausalLM": scaled_llama(architecture="MistralForCausalLM")}
    (op,) = run([AcmeScale], "engine", models=models).ops
    assert op.detail == "only in the full profile's engine.mistral.chunking"


def test_a_named_attention_is_checked_at_a_block_size_that_it_takes():
    class Wide(AcmeAttention):
        block_sizes = (32, 64)

    report = run([Wide], ["attention.causal", "engine.llama.chunking"], attention_backend="acme")
    assert report.counts()["passed"] == 2, str(report)
    assert not report.ops[0].detail


@pytest.mark.parametrize(
    ("backend", "name"), [(SoundBackend, "packaging.complete-classes"), (None, LAST)]
)
def test_an_incomplete_op_fails_whatever_is_selected(backend, name):
    class Unfinished(Add):
        name = "acme"

    (failed,) = run([Unfinished], "ops.add", backend=backend).failures
    assert failed.name == name
    assert "__call__" in failed.failure.actual


@pytest.mark.slow
def test_an_op_that_only_ranks_call_is_proved_by_them():
    plugins = Plugins.discover()
    plugins.add("ranks", norm_for_ranks)
    report = run_conformance(
        "portable", plugins=plugins, profile="small", only=["ops.rms-norm", "collectives"]
    )
    (op,) = report.ops
    assert (op.status, op.checks) == (OpStatus.PROVED, ("collectives.split-model",)), op.detail
