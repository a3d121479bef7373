"""The suite credits quantised ops, passes correct ones, and takes quantised models."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule.backends import sdk
from ferrule.backends.portable.ops import PortableLinear
from ferrule.conformance import OpStatus, Status, run_conformance
from ferrule.conformance.bench import OpBench, Workload
from ferrule.conformance.reference.quantized import weights_of
from ferrule.conformance.schemes import SCHEMES
from ferrule.conformance.seeded_matrices import seeded_matrix
from ferrule.core.config import EngineOptions
from ferrule.core.errors import FerruleError
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.conformance.broken_quantized import ReadsQuantized
from tests.conformance.faults import NAME, SoundBackend, WholeBackend, WholeExecutor, plugins_with
from tests.conformance.quantized_ops import QuantizedLinear, QuantizingBackend, rounded_in_groups
from tests.conformance.test_faults import TIERS
from tests.conformance.test_own_ops import plugins_offering, statuses
from tests.support import gguf_files
from tests.support.checkpoints import save_tiny_model
from tests.support.cli import run_cli

OP_CHECKS = "ops.quantized-*"
ENGINE_CHECKS = ["engine.quantized-checkpoint", "flags.kv-cache-dtype"]


def run(part, only, profile="small", **options):
    return run_conformance(NAME, plugins=plugins_with(part), only=only, profile=profile, **options)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_reference_and_the_loader_agree_on_the_weights(scheme):
    matrix = seeded_matrix(np.random.default_rng(0), scheme, 9, 600)
    np.testing.assert_allclose(weights_of(matrix), matrix.dequantize(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("values", "dtype"), [("fp4", ml_dtypes.float4_e2m1fn), ("fp8", ml_dtypes.float8_e4m3fn)]
)
def test_the_reference_has_the_levels_of_ml_dtypes(values, dtype):
    format = sdk.WeightFormat(values=values)
    codes = np.arange(2**format.bits, dtype=np.uint8)[None]
    matrix = sdk.QuantizedMatrix(format=format, values=codes, scales=np.ones((1, 1), np.float32))
    np.testing.assert_array_equal(weights_of(matrix), codes.view(dtype).astype(np.float64))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "only"),
    [
        ("small", TIERS),
        pytest.param(
            "full", [OP_CHECKS, "attention.fp8-*", *ENGINE_CHECKS], marks=pytest.mark.extended
        ),
    ],
    ids=["small", "full"],
)
def test_correct_ops_that_round_all_they_may_pass(profile, only):
    report = run(QuantizingBackend, only, profile)
    assert report.passed, report.summary()
    assert set(statuses(report).values()) == {OpStatus.PROVED}
    assert {report[name].status for name in ENGINE_CHECKS} == {Status.PASSED}


def test_a_backend_with_no_kernel_claims_none_and_still_serves(caplog):
    report = run(SoundBackend, [OP_CHECKS, *ENGINE_CHECKS])
    assert [result.status for result in report.results] == [Status.NOT_CLAIMED] * 6 + [
        Status.PASSED
    ] * 2
    assert not caplog.records


@pytest.mark.parametrize(
    ("part", "status"), [(WholeExecutor, Status.NOT_CLAIMED), (ReadsQuantized, Status.PASSED)]
)
def test_an_executor_is_checked_only_if_it_reads_quantized_models(part, status):
    assert {result.status for result in run(part, ENGINE_CHECKS).results} == {status}


def test_an_executor_that_loads_its_own_weights_refuses_gguf_of_floats(tiny_llama, tmp_path):
    class OwnInt8(WholeBackend):
        def capabilities(self):
            return replace(super().capabilities(), quantizations=("int8",))

    path = gguf_files.write_gguf(tmp_path / "model.gguf", *gguf_files.convert(tiny_llama))
    options = EngineOptions(model=str(path), device=NAME, quantization="int8")
    with pytest.raises(FerruleError, match="in its own way, and cannot take gguf"):
        _ = OwnInt8(resolve_config(options, plugins_with(OwnInt8))).settings


def taking_only(format, features=None):
    class OneFormat(QuantizedLinear):
        format_features = features or format.features

        @classmethod
        def why_unsupported(cls, spec, ops):
            is_round = all(size % 128 == 0 for size in (spec.in_features, *spec.out_features))
            return None if spec.formats[0] == format and is_round else "another format or size"

    return plugins_offering(OneFormat)


@pytest.mark.parametrize(
    "format",
    [
        SCHEMES[1].format,
        SCHEMES[-2].format,
        sdk.WeightFormat(values="int5", group_size=64, scale_type="bfloat16", offsets="zeros"),
    ],
    ids=["in the small profile", "in the full profile", "with no name"],
)
def test_an_op_of_a_single_format_is_proved(format):
    only = ["ops.linear", "ops.quantized-linear"]
    report = run_conformance(NAME, plugins=taking_only(format), only=only, profile="small")
    assert report.passed, report.summary()
    (op,) = report.ops
    assert (op.status, op.checks) == (OpStatus.PROVED, ("ops.quantized-linear",))
    assert "fallback" not in report["ops.linear"].detail


def test_the_checks_of_floats_do_not_select_a_quantized_op():
    plugins = plugins_offering(QuantizedLinear)
    report = run_conformance(NAME, plugins=plugins, only="ops.linear", profile="small")
    assert statuses(report) == {"QuantizedLinear": OpStatus.NOT_SELECTED}


def test_an_op_whose_features_are_misspelt_is_told_so():
    plugins = taking_only(SCHEMES[0].format, frozenset({"INT4"}))
    only = "ops.quantized-linear"
    (failed,) = run_conformance(NAME, plugins=plugins, only=only, profile="small").failures
    assert "its `format_features` list none of int4, int5" in failed.failure.actual


class FourBitScheme(SoundBackend):
    """Has a scheme of its own name, in which only its `Linear` knows how matrices are held."""

    class Linear(PortableLinear):
        def pack(self, weights, biases=()):
            if self.precision.quantization and not self.spec.sensitive:
                floats = (torch.from_numpy(weight.astype(np.float32)) for weight in weights)
                weights = [rounded_in_groups(weight, 32, 7).numpy() for weight in floats]
            return super().pack(weights, biases)

    own_ops = (Linear,)

    def capabilities(self):
        return replace(super().capabilities(), quantizations=("acme4",))

    def precision(self):
        return replace(super().precision(), quantization=self.config.quantization)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "profile"),
    [
        ("ops.quantization", "small"),
        ("flags.quantization", "full"),
        pytest.param("ops.quantization", "full", marks=pytest.mark.extended),
    ],
)
def test_a_scheme_of_the_backends_own_is_held_to_four_bits(check, profile):
    result = run(FourBitScheme, check, profile)[check]
    assert (result.status, result.detail) == (Status.PASSED, "acme4"), result.explain()


@pytest.fixture(scope="module")
def fp8_model(tmp_path_factory):
    """A seeded Llama as an `fp8` checkpoint, with a scale for each matrix."""
    model = save_tiny_model(tmp_path_factory.mktemp("fp8"), "llama")
    tensors = load_file(model / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if ".layers." in name and tensor.ndim == 2:
            scale = tensors[f"{name}_scale"] = tensor.abs().max().float() / 448
            tensors[name] = (tensor / scale).to(torch.float8_e4m3fn)
    save_file(tensors, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (model / "config.json").write_text(json.dumps(config))
    return str(model)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_a_quantized_checkpoint_is_traced_and_served(fp8_model, device):
    report = run_conformance(device, model=fp8_model, only="checkpoint", profile="small")
    assert report.counts()["passed"] == 2, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.extended] * (case not in ("mixtral", "gpt2")))
        for case in gguf_files.DECODERS
    ],
)
def test_a_gguf_file_is_traced_and_served(tmp_path, case):
    source = gguf_files.save_source(tmp_path / "source", case, **gguf_files.WIDE)
    tensors = gguf_files.convert(source)
    model = gguf_files.write_gguf(tmp_path / "model.gguf", *tensors, gguf_files.Type.Q4_0)
    report = run_conformance("cpu", model=str(model), only="checkpoint", profile="small")
    assert report.counts()["passed"] == 2, str(report)


@pytest.mark.slow
def test_the_trace_names_the_quantized_op_that_diverges(fp8_model):
    class ReadsFnuz(QuantizedLinear):
        def levels(self, format, codes):
            return super().levels(format, codes) / 2

    (failed,) = run(ReadsFnuz, "checkpoint.layers", model=fp8_model).failures
    assert failed.failure.case.endswith("model.layers.0.self_attn: faulty linear")


def bench(part, **options):
    plugins, workloads = plugins_with(part), [Workload(1, 1, 7)]
    return OpBench(NAME, plugins=plugins, profile="small", workloads=workloads, **options).run()


@pytest.mark.slow
def test_the_benchmark_counts_the_bytes_of_the_format():
    report = bench(QuantizingBackend, quantization="int4", only="ops.quantized-gated-mlp")
    ((mlp,),) = (step.ops for step in report.workloads)
    values, activations = 3 * 128 * 192, 2 * 128 * 4
    assert mlp.num_bytes == values // 2 + values // 32 * (2 + 1) + activations
    assert mlp.is_quantized
    assert mlp.portable_seconds
    assert "Matrices are kept as int4 in groups of 32 with zeros." in report.notes


@pytest.mark.slow
def test_the_benchmark_takes_a_quantized_checkpoint_or_a_scheme_of_the_backends_own(fp8_model):
    assert "Matrices are kept as fp8" in str(bench(QuantizingBackend, model=fp8_model))
    assert "is quantized (fp8), but is timed as floats" in str(bench(SoundBackend, model=fp8_model))
    assert bench(FourBitScheme, quantization="acme4").precision.startswith("acme4 weights")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantization=int4", "--quantization needs --bench"),
        ("--bench --quantization=int4", "'portable' has no kernel for it"),
        ("--bench --quantization=awq", "the checkpoint is not in that format"),
        ("--bench --quantization=int3", "--quantization int3: "),
    ],
)
def test_a_quantization_that_cannot_be_timed_is_refused(flags, message):
    common = "--device=portable", "--profile=small", "--only=ops.add"
    with pytest.raises(FerruleError, match=message):
        run_cli("conformance", *common, *flags.split())
