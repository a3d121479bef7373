"""The GPU steps that check correctness: they fail on a wrong answer or a crash."""

import os
import re
from contextlib import closing
from copy import deepcopy
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import transformers
import triton
import triton.language as tl

from ci.gpu.context import StepContext, open_device, report
from ferrule.backends import sdk
from ferrule.backends.runner.self_check.check import SelfCheck
from ferrule.core.engine import Engine
from ferrule.core.request import Request
from ferrule.models.loader.quantizers import Fp8Quantizer, Int4Quantizer, quantize_in_chunks

_request_ids = count()
_MAX_ERROR_RATIO = 2
_MAX_FP8_ERROR_RATIO = 16
"""The most error with inputs and KV in E4M3, which has four bits fewer than bfloat16."""
_FEWER_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4}
_REFERENCE_SHAPES = {"qwen3-0.6b": {}, "qwen3-30b-a3b": _FEWER_EXPERTS}
_FAMILY_SHAPES = {
    "qwen3.5-0.8b": {"full_attention_interval": 2},
    "deepseek-v3": {"hidden_size": 1024, "intermediate_size": 2048, "n_routed_experts": 32}
    | {"moe_intermediate_size": 256, "num_attention_heads": 64, "num_key_value_heads": 64},
    "gpt-oss-20b": {"num_local_experts": 8},
    "granite-4-h-tiny": {"num_local_experts": 16},
    "gemma4": {},
}
"""Families that between them have every kind of layer, cut down to two layers that load quickly."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(message)


def self_check(context: StepContext, **options: Any) -> None:
    """Times the self-check on the 8B shape: cold, once compiled, and with cached verdicts."""
    folder = context.model_folder("llama-3.1-8b", num_hidden_layers=1)
    options |= {"backend_options": {"self_check": True}, "num_kv_blocks": 1024}
    for start, target in (("first", {}), ("compiled", {"at_most": 10}), ("cached", {"at_most": 0})):
        if start != "cached":
            os.environ["FERRULE_CACHE_DIR"] = str(folder / start)
        with context.alone(), context.engine(folder, **options) as engine:
            summary = engine.executor.describe()["self-check"]
        report(f"seconds, {start}", float(re.findall(r"([\d.]+) s", summary)[0]), **target)
        require(summary.endswith(" 0 failed"), summary)


@torch.no_grad()
def round_as_at_load(model: torch.nn.Module, quantizer: sdk.Quantizer) -> None:
    """Gives transformers' model the weights that `--quantization` would keep."""
    for name, weights in model.model.layers.named_parameters():
        if weights.ndim > 1 and not name.endswith("mlp.gate.weight"):  # a router stays as it is
            rows = weights.flatten(0, -2).float().cpu().numpy()
            rounded = quantize_in_chunks(quantizer, rows).dequantize()
            weights.copy_(torch.from_numpy(rounded).view(weights.shape))


def reference(context: StepContext, shapes: dict[str, Any] = _REFERENCE_SHAPES) -> None:
    """Compares bfloat16 logprobs from graphs with transformers' in float32, dense and MoE."""
    ratios = {}
    for shape, changes in shapes.items():
        error, reference_error = _logprob_errors(context, shape, shape, changes)
        ratios[shape] = error / reference_error
        report(f"{shape}, logprob error over transformers'", ratios[shape], at_most=1)
    require(all(ratio <= _MAX_ERROR_RATIO for ratio in ratios.values()), f"too large: {ratios}")


def family_reference(context: StepContext) -> None:
    """Does the same for the delta rule, latent attention, gpt-oss, Mamba2 and heads of 512."""
    reference(context, _FAMILY_SHAPES)


def quantized_reference(context: StepContext) -> None:
    """Does the same with quantised weights, which transformers gets dequantised, and FP8 KV."""
    dense, moe = _REFERENCE_SHAPES
    for shape, quantizer, kv_cache_dtype, allowed in (
        (dense, Int4Quantizer(), "auto", _MAX_ERROR_RATIO),
        (dense, Fp8Quantizer(), "fp8", _MAX_FP8_ERROR_RATIO),
        (moe, Int4Quantizer(), "auto", _MAX_ERROR_RATIO),
    ):
        label, changes = f"{shape} in {quantizer.name}", _REFERENCE_SHAPES[shape]
        error, reference_error = _logprob_errors(
            context, label, shape, changes, quantizer, kv_cache_dtype=kv_cache_dtype
        )
        ratio = error / reference_error
        report(f"{label}, logprob error over transformers'", ratio, at_most=allowed)
        require(ratio <= allowed, f"{label} errs by {error}, not {reference_error}")


def _logprob_errors(
    context: StepContext,
    label: str,
    shape: str,
    changes: dict[str, int],
    quantizer: sdk.Quantizer | None = None,
    **options: Any,
) -> list[float]:
    """Returns the RMS errors of Ferrule's logprobs, and of transformers' in bfloat16."""
    folder = context.model_folder(shape, num_hidden_layers=2, vocab_size=32000, **changes)
    device = open_device(context.config(folder))[0].torch_device
    torch.manual_seed(0)
    with device:
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weights in model.named_parameters():
        if name.endswith(("A_log", "sinks")):  # as initialised, no state lasts and no sink matters
            weights.data.normal_(-3 if name.endswith("A_log") else 3, 2)
    model.eval().save_pretrained(folder)
    exact_model = deepcopy(model).float()
    if quantizer:
        options["quantization"] = quantizer.name
        round_as_at_load(exact_model, quantizer)
        model.load_state_dict(exact_model.state_dict())
    with context.engine(folder, load_format="auto", num_kv_blocks=1024, **options) as engine:
        served = [each for batch in _batches(context) for each in _serve(engine, *batch)]
        require(not engine.stats().graph_misses, "a step ran eagerly")
        report(f"{label}, ops", engine.executor.describe()["ops"])
    ours = np.concatenate([[entry.top_logprobs for entry in scored] for _, scored in served])
    theirs, exact = _top_logprobs(model, served), _top_logprobs(exact_model, served)
    return [float(np.sqrt(np.mean((each - exact) ** 2))) for each in (ours, theirs)]


def _batches(context: StepContext) -> list[tuple[list[int], int, bool]]:
    """Returns each batch's prompt lengths, output tokens, and whether prompts are scored."""
    full = [([700, 37], 2, True), ([5000, 3000, 300, 2, 1], 16, False), ([900], 16, False)]
    return context.pick(full, [([6, 2], 3, True)])


def _serve(
    engine: Engine, lengths: list[int], outputs: int, scores: bool
) -> list[tuple[list[int], list[sdk.TokenLogprobs]]]:
    """Runs one batch, and returns each request's tokens and the logprobs of its last ones."""
    logprobs = {"logprobs": 5, "prompt_logprobs": 5 if scores else None}
    params = sdk.SamplingParams(temperature=0, max_tokens=outputs, ignore_eos=True, **logprobs)
    served = {}
    for length in lengths:
        prompt = Random(length).choices(range(engine.config.spec.vocab_size), k=length)
        served[request_id := next(_request_ids)] = list(prompt), []
        engine.add(Request(request_id, prompt, params))
    while engine.has_work:
        for update in engine.step():
            tokens, entries = served[update.request_id]
            tokens += update.token_ids
            entries += [*(update.prompt_logprobs or ()), *(update.logprobs or ())]
    return list(served.values())


@torch.no_grad()
def _top_logprobs(
    model: torch.nn.Module, served: list[tuple[list[int], list[sdk.TokenLogprobs]]]
) -> np.ndarray:
    """Returns the model's logprobs for the top tokens that the engine listed."""
    rows = []
    for tokens, entries in served:
        logits = model(torch.tensor([tokens[:-1]], device=model.device)).logits[0, -len(entries) :]
        listed = torch.tensor([entry.top_token_ids for entry in entries], device=model.device)
        rows.append(logits.float().log_softmax(1).gather(1, listed).cpu().numpy())
    return np.concatenate(rows)


def every_kernel(context: StepContext) -> None:
    """Runs every kernel at sizes that no tile divides, for compute-sanitizer to watch."""
    sizes = {"hidden_size": 328, "intermediate_size": 200, "vocab_size": 9001, "head_dim": 80}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2}
    moe = _FEWER_EXPERTS | {"moe_intermediate_size": 72, "mlp_only_layers": [0]}
    _try_each_op(
        context,
        (context.model_folder("qwen3-30b-a3b", **sizes, **moe), {}),
        (context.model_folder("qwen3-0.6b", **sizes), {"quantization": "int8"}),
        (context.model_folder("qwen3-30b-a3b", **sizes, **moe), {"quantization": "int4"}),
        (
            context.model_folder("qwen3-0.6b", **sizes),
            {"quantization": "fp8", "kv_cache_dtype": "fp8"},
        ),
    )


def family_kernels(context: StepContext) -> None:
    """Does the same for the kernels that only the families have."""
    sizes = {"hidden_size": 328, "intermediate_size": 200, "vocab_size": 9001}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2}
    delta_net = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 80}
    delta_net |= {"linear_key_head_dim": 24, "linear_value_head_dim": 40}
    latent = {"num_key_value_heads": 6, "kv_lora_rank": 72, "qk_rope_head_dim": 24}
    latent |= {"n_routed_experts": 24, "moe_intermediate_size": 72}
    changes = {
        "qwen3.5-0.8b": _FAMILY_SHAPES["qwen3.5-0.8b"] | delta_net,
        "deepseek-v3": latent,
        "gpt-oss-20b": {"num_local_experts": 5},
    }
    folders = (context.model_folder(shape, **sizes | each) for shape, each in changes.items())
    _try_each_op(context, *((folder, {}) for folder in folders))


def _try_each_op(context: StepContext, *models: tuple[Path, dict[str, Any]]) -> None:
    """Runs the self-check's trials for each model's folder, with its engine options."""
    plugins, tried = sdk.Plugins.discover(), 0
    for folder, options in models:
        config = context.config(folder, enforce_eager=True, **options)
        backend = plugins.choose_backend(config.device)(config)
        with closing(backend.create_executor(plugins, 0)) as runner:
            check = SelfCheck(backend, plugins, runner.device, Path(folder, "verdicts"))
            fallbacks = runner.choose_ops(None, check.check_op).fallbacks
        require(not check.counts["failed"], "; ".join(fallbacks))
        tried += check.counts["tried"]
    report("ops tried", tried)


def nccl(context: StepContext) -> None:
    """Connects one NCCL rank, and captures and replays both collectives in a graph."""
    device, _ = open_device(context.config(folder := context.model_folder("smollm2-135m")))
    collectives = device.runtime.connect(sdk.Placement(rendezvous=f"file://{folder}/store"))
    x, out = device.zeros((2, 3, 8), "bfloat16")

    def work() -> None:
        out.copy_(collectives.all_gather(collectives.all_reduce_in_place(x + 1), [8]))

    pool = device.runtime.create_graph_pool()
    pool.warm_up(work)
    replay = pool.capture(work)
    x.fill_(4)
    replay()
    require((device.download(out).wait() == 5).all(), "a replay gave the wrong sum")
    del replay, pool  # NCCL waits for the graphs that hold its work
    torch.distributed.destroy_process_group()  # while its store's folder still exists
    report("closed", True)


@triton.jit
def _fails_an_assertion():
    assert tl.program_id(0) < 0


def fault(context: StepContext) -> None:
    """Checks that a GPU fault during decode raises, and that the engine can then be closed."""
    folder = context.model_folder("smollm2-135m", num_hidden_layers=2)
    with context.engine(folder, num_kv_blocks=64) as engine:
        device = engine.executor.device
        engine.add(Request(0, [1, 2], sdk.SamplingParams(max_tokens=20, ignore_eos=True)))
        engine.step()
        device.runtime.launch(_fails_an_assertion, (1,), debug=True)
        try:
            while engine.has_work:
                engine.step()
        except RuntimeError as error:
            report("raised", str(error).partition("\n")[0])
        require(device.fault(), "the device reports no fault")
    report("closed", True)
