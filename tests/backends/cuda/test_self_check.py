"""Tests the CUDA backend's self-check and `ferrule tune`, with deliberately broken kernels."""

import json
import logging
import re
from contextlib import contextmanager
from dataclasses import replace

import pytest
import triton
import triton.language as tl

from ferrule.backends import sdk
from ferrule.backends.cuda import tuning
from ferrule.backends.cuda.tiles import Tiles, read_table, write_table
from ferrule.backends.cuda.triton_op import TritonOp
from tests.backends.cuda.conftest import DEVICE, EMULATED
from tests.support.checkpoints import save_tiny_model
from tests.support.cli import run_cli
from tests.support.engines import Reference, generate, greedy, open_engine, random_prompts

pytestmark = pytest.mark.slow

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 12, "num_kv_blocks": 4}
FLAGS = [f"--{name}={value}" for name, value in SIZES.items()]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_hidden_layers=1)


def start(model, self_check=True, dtype="float32", **options):
    backend_options = {"self_check": self_check}
    return open_engine(
        model, device=DEVICE, dtype=dtype, backend_options=backend_options, **SIZES | options
    )


@contextmanager
def miscompiled(kernel_name, change):
    """Breaks a kernel: `change(op, constants)` edits the constants that it is launched with."""
    launch = TritonOp.launch

    def broken(op, kernel, grid, *arguments, **constants):
        if kernel.__name__ == kernel_name:
            change(op, constants)
        launch(op, kernel, grid, *arguments, **constants)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TritonOp, "launch", broken)
        yield


def caps_scores_unless_cautious(op, constants):
    constants["SOFTCAP"] = 0.0 if op.is_cautious else 0.5


def skips_the_tail(op, constants):
    constants["WIDTH"] //= 2


def error_of(engine, model):
    (prompt,) = random_prompts(6)
    (generation,) = generate(engine, [prompt], greedy(3, logprobs=1, prompt_logprobs=0))
    return Reference(model).largest_error(prompt, generation)


@pytest.mark.parametrize(
    ("is_moe", "options"),
    [
        (True, {"dtype": "bfloat16"}),
        (True, {"quantization": "int8"}),
        pytest.param(
            False,
            {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8"},
            marks=pytest.mark.extended,
        ),
    ],
    ids=str,
)
def test_the_kernels_pass(model, tiny_llama, caplog, is_moe, options):
    rows = {} if is_moe else {"max_num_batched_tokens": 19}  # enough to round the inputs
    with start(
        model if is_moe else tiny_llama, **options, **rows, enforce_eager=not is_moe
    ) as engine:
        assert engine.executor.describe()["self-check"].endswith(" 0 failed")
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_miscompiled_kernels_cost_speed_and_no_answer(model, caplog):
    with miscompiled("attend_tokens", caps_scores_unless_cautious):
        with start(model, self_check=False, enforce_eager=True) as engine:
            assert error_of(engine, model) > 1e-2
        with miscompiled("rms_norm", skips_the_tail), start(model) as engine:
            assert error_of(engine, model) < 2e-4
            assert engine.stats().graph_replays > 0
    assert (
        "attention falls back to triton-cautious (triton: it failed the self-check" in caplog.text
    )
    assert "add_rms_norm falls back to composed (triton: it failed" in caplog.text
    assert "rms_norm falls back to portable (triton: it failed" in caplog.text
    assert "; triton-cautious: it failed the self-check" in caplog.text


@pytest.mark.extended
@pytest.mark.parametrize(
    ("quantization", "kernel_name", "constant", "value", "op"),
    [
        ("int4", "multiply_packed", "ROWS", 16, "linear"),
        ("fp8", "multiply_packed_vector", "GATE", "", "linear"),
        ("fp8", "multiply_packed_vector", "GATE", "silu", "gated_mlp"),
    ],
)
def test_a_quantised_kernel_that_is_a_fifth_off_on_one_path_fails(
    tiny_llama, caplog, monkeypatch, quantization, kernel_name, constant, value, op
):
    launch = TritonOp.launch

    def broken(op, kernel, grid, out, *arguments, **constants):
        launch(op, kernel, grid, out, *arguments, **constants)
        if kernel.__name__ == kernel_name and constants[constant] == value and not op.is_cautious:
            out.mul_(1.2)

    monkeypatch.setattr(TritonOp, "launch", broken)
    options = {"quantization": quantization, "enforce_eager": True, "max_num_batched_tokens": 19}
    start(tiny_llama, dtype="bfloat16", **options).__enter__().close()
    assert re.search(rf"\b{op} falls back to \S+ \(triton: it failed the self-check", caplog.text)


@pytest.mark.extended
def test_a_miscompiled_quantised_kernel_leaves_the_matrices_packed(tiny_llama, caplog):
    def ignores_the_last_inputs(op, constants):
        constants["LAYOUT"] = replace(constants["LAYOUT"], inputs=constants["LAYOUT"].inputs - 7)

    with miscompiled("multiply_packed_vector", ignores_the_last_inputs):
        start(tiny_llama, quantization="int4", enforce_eager=True).__enter__().close()
    assert "linear falls back to triton-cautious (triton: it failed the self-check" in caplog.text
    assert "dequantised" not in caplog.text


@triton.jit
def fails_an_assertion():
    assert tl.program_id(0) < 0


@pytest.mark.skipif(not EMULATED, reason="a real GPU runs nothing after it")
def test_a_kernel_that_faults_is_left_out_at_the_next_start(model, caplog):
    def fault(op, constants):
        if not op.is_cautious:
            op.runtime.launch(fails_an_assertion, (1,))

    with miscompiled("fill_tokens", fault):
        with pytest.raises(sdk.BackendError, match=r"fill_tokens ended in a fault .* start again"):
            start(model)
        assert "the device has faulted" in caplog.text
        with start(model, enforce_eager=True) as engine:
            assert "triton-cautious (fill_tokens)" in engine.executor.describe()["ops"]


@pytest.mark.extended
def test_tuning_refuses_a_wrong_candidate_and_the_backend_reads_the_rest(model, monkeypatch):
    def wrong_if_narrow(op, constants):
        constants["SOFTCAP"] = 0.5 * (constants["tiles"].columns == 32)

    def narrow_is_quick(op, key, settings, repeats):
        assert measure(op, key, settings, 1) > 0
        return op.device.tiles[key].columns

    measure = tuning._time
    monkeypatch.setattr(tuning, "_time", narrow_is_quick)

    def wrong_by_default(op, constants):  # which at first fails its sibling's trials too
        constants["SOFTCAP"] = 0.5 * (constants["tiles"] == Tiles(128, 64, 1, 8, 3))

    with (
        miscompiled("attend_tokens", wrong_if_narrow),
        miscompiled("attend_prompts", wrong_by_default),
    ):
        arguments = ["tune", str(model), "--device", DEVICE, "--dtype=float16", *FLAGS]
        lines = run_cli(*arguments).output.splitlines()
    assert sum("rows=16 columns=32" in line and "refused" in line for line in lines) == 4
    with open(lines[-1].removeprefix("the table is in ")) as file:
        table = json.load(file)
    columns = {key.partition(":")[0]: tiles["columns"] for key, tiles in table["tiles"].items()}
    assert (table["version"], columns["attend_tokens"], columns["attend_prompts"]) == (1, 64, 32)
    assert {"multiply_groups", "multiply_groups, crowded", "score_chunks"} < set(columns)

    used = set()
    with miscompiled("attend_prompts", lambda op, constants: used.add(constants["COLUMNS"])):
        start(model, self_check=False, dtype="float16", enforce_eager=True).__enter__().close()
    assert used == {32}


@pytest.mark.extended
def test_tuning_covers_the_quantised_kernels(tmp_path):
    model = save_tiny_model(tmp_path / "moe", "qwen3_moe", mlp_only_layers=[0])
    arguments = ["tune", str(model), "--device", DEVICE, "--dtype=bfloat16", "-q", "int4", *FLAGS]
    output = run_cli(*arguments).output
    assert "refused" not in output
    assert set(re.findall(r"(?m)^multiply_packed(.*?):", output)) == {
        *("", ", many rows", "_vector", "_vector, gated", "_groups", "_groups, crowded")
    }


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("qwen3_5_text", {"advance_tokens", "scan_chunks"}),
        ("nemotron_h", {"advance_tokens", "scan_chunks", "multiply_groups"}),
        ("glm4_moe_lite", {"attend_latents", "attend_latents, prompts"}),
        ("gpt_oss", {"attend_tokens", "attend_prompts", "multiply_groups"}),
    ],
)
def test_tuning_covers_each_family(tmp_path, family, kernels):
    model = save_tiny_model(tmp_path / "model", family)
    output = run_cli("tune", str(model), "--device", DEVICE, "--dtype=bfloat16", *FLAGS).output
    assert "refused" not in output
    assert kernels < set(re.findall(r"(?m)^(\w.*?):", output))


@pytest.mark.skipif(not EMULATED, reason="a real GPU runs nothing after it")
def test_tuning_goes_on_past_a_candidate_that_faults(tiny_llama):
    def fault(op, constants):
        if constants["tiles"].columns == 2048:
            op.runtime.launch(fails_an_assertion, (1,))

    arguments = ["tune", str(tiny_llama), "--device", DEVICE, *FLAGS]
    with miscompiled("score_chunks", fault):
        first, second = (run_cli(*arguments, catch=Exception) for _ in range(2))
    assert "columns=2048 warps=4: refused, RuntimeError: CUDA error" in first.output
    assert str(first.exception).endswith("run this again to go on")
    assert (second.exit_code, second.output.count("chosen")) == (0, 1)


def test_a_device_with_nothing_to_tune_says_so(model):
    with pytest.raises(sdk.ConfigError, match="'portable' has nothing to tune"):
        run_cli("tune", model, "--device=portable")


VERSION_1 = """{"version": 1, "chip": "H100", "tiles": {"k": {"rows": 16, "columns": 64, "depth": 1,
"warps": 8, "stages": 3, "library": false}}}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_table_opens(tmp_path, encoding):
    (path := tmp_path / "table.json").write_text(VERSION_1, encoding, newline="\r\n")
    assert read_table(path, "H100") == {"k": Tiles(16, 64, 1, 8, 3)}
    write_table(path, "H100", read_table(path, "H100"))
    assert json.loads(path.read_text()) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "at version: Input should be 1"),
        ("H100", "A100", "is for 'A100', and this is 'H100'"),
        ("64", "48", "at tiles.k.columns: .* power of two"),
        ("rows", "row", "at tiles.k.row: "),
        ("}}}", "", "is not JSON"),
    ],
)
def test_a_bad_table_is_named(tmp_path, old, new, message):
    (path := tmp_path / "table.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(sdk.ConfigError, match=f"table.json.*{message}"):
        read_table(path, "H100")
