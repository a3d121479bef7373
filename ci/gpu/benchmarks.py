"""The GPU steps that measure speed, on seeded random bfloat16 weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import count
from random import Random
from time import perf_counter
from typing import Any

import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ci.gpu.context import StepContext, open_device, report
from ci.gpu.timing import copy_bandwidth, report_profile
from ferrule.backends import sdk
from ferrule.backends.cuda.attention import TritonAttention
from ferrule.backends.cuda.timing import seconds_on_device
from ferrule.backends.cuda.workloads import attention_call
from ferrule.backends.runner import tuning
from ferrule.backends.runner.op_table import OpTable
from ferrule.backends.runner.warmup import FixedMask
from ferrule.bench.cost import model_costs
from ferrule.bench.workloads import Workload, time_workload
from ferrule.conformance.bench import OpBench
from ferrule.core.engine import Engine
from ferrule.core.request import Request

_request_ids = count(10**6)


def machine(context: StepContext) -> None:
    """Reports the GPU, the library versions, copy bandwidth and bfloat16 TFLOP/s."""
    device, _ = open_device(context.config(context.model_folder("smollm2-135m")))
    report("device", device.describe())
    report("versions", {name: version(name) for name in ("torch", "triton", "transformers")})
    side = context.pick(8192, 32)
    square = device.zeros((side, side), "bfloat16").normal_()
    with context.alone():
        report("copy GB/s", copy_bandwidth(device, context) / 1e9)
        seconds = seconds_on_device(device, lambda: square @ square, context.repeats)
    report("bfloat16 TFLOP/s", 2 * side**3 / seconds / 1e12)


def op_times(context: StepContext) -> None:
    """Times each op at a dense and an MoE model's shapes, as `ferrule conformance --bench` does."""
    for shape in ("llama-3.1-8b", "qwen3-30b-a3b"):
        folder, profile = context.model_folder(shape), context.pick("full", "small")
        with context.alone():
            timings = OpBench(context.device, model=str(folder), profile=profile).run()
        print(timings, flush=True)
        report(f"op times, {shape}", timings.to_dict())


def one_stream(
    context: StepContext,
    shape: str,
    *,
    bandwidth_fraction: float | None = None,
    prompt_ms: float | None = None,
    layers: int | None = None,
    **options: Any,
) -> None:
    """Times and profiles the decode of one request and of 16, then a long prefill.

    `bandwidth_fraction` and `prompt_ms` are the targets to report beside the results.
    """
    folder = context.model_folder(shape, **{"num_hidden_layers": layers} if layers else {})
    options["num_kv_blocks"] = context.pick(1100, 16)  # to leave memory for the other steps
    config = context.config(folder, **options)
    device, precision = open_device(config)
    model = sdk.Plugins.discover().model(config.spec.architecture)
    costs = model_costs(model, config.spec, precision)
    decode = Workload("decode", 1, 4, context.pick(257, 3), timed="decode")
    prompt = Workload("prompt", 1, context.pick(8192, 8), 1, timed="prompt")
    batch = Workload("batch", context.pick(16, 2), 4, context.pick(65, 2), timed="decode")
    with context.engine(folder, **options) as engine, context.alone():
        _report_ops(engine)
        bandwidth = copy_bandwidth(device, context)
        seconds = _best_time(engine, decode, context)
        report("decode tokens/s", decode.counted_tokens / seconds)
        reached = costs.of(decode).bytes_read / seconds / bandwidth
        report(
            "share of copy bandwidth",
            reached,
            **{"at_least": bandwidth_fraction} if bandwidth_fraction else {},
        )
        report("decode of 16, tokens/s", batch.counted_tokens / _best_time(engine, batch, context))
        milliseconds = 1e3 * _best_time(engine, prompt, context)
        report("prompt ms", milliseconds, **{"at_most": prompt_ms} if prompt_ms else {})
        _profile_decode("decode", engine, [[1, 2]], context)
        _profile_decode("decode of 16", engine, [[1, 2]] * 16, context)
        report_profile("prompt", device, partial(time_workload, engine, prompt), steps=1)


def tune(context: StepContext) -> None:
    """Runs `ferrule tune` on the 1B shape, and times it with the table, kept among the results."""
    options = {"backend_options": {"tiles": str(context.results / "tiles.json")}}
    config, lines = context.config(context.model_folder("llama-3.2-1b"), **options), []
    with context.alone():
        for line in tuning.tune(config, sdk.Plugins.discover()):
            print(line)
            lines.append(line)
    report("candidates timed", sum(line.endswith("µs") for line in lines))
    report("candidates refused", sum(": refused" in line for line in lines), at_most=0)
    one_stream(context, "llama-3.2-1b", **options)


def _report_ops(engine: Engine) -> None:
    """Reports which ops serve, so that no fallback can hide behind a figure."""
    described = engine.executor.describe()
    report("ops", f"{described['ops']}; self-check: {described.get('self-check', 'off')}")


def _best_time(engine: Engine, workload: Workload, context: StepContext) -> float:
    return min(time_workload(engine, workload) for _ in range(min(3, context.repeats)))


def _steady_decode(
    engine: Engine, prompts: list[list[int]], steps: int, constraint: Any = None, **settings: Any
) -> Callable[[], None]:
    """Prefills the prompts. Returns a function that runs `steps` decode steps, then aborts them."""
    prompts = prompts[: engine.settings.limits.capacity]
    ids = [next(_request_ids) for _ in prompts]
    params = sdk.SamplingParams(
        **{"temperature": 0, "max_tokens": None, "ignore_eos": True} | settings
    )
    for request_id, prompt in zip(ids, prompts, strict=True):
        engine.add(Request(request_id, prompt, params), constraint)
    while len(engine.step()) < len(prompts):
        if not engine.has_work:
            raise SystemExit("the requests never ran all together")

    def run() -> None:
        for _ in range(steps):
            engine.step()
        for request_id in ids:
            engine.abort(request_id)
        while engine.has_work:
            engine.step()

    return run


def _profile_decode(
    name: str, engine: Engine, prompts: list[list[int]], context: StepContext
) -> None:
    steps = context.repeats
    report_profile(name, engine.executor.device, _steady_decode(engine, prompts, steps), steps)


def _requests(context: StepContext, vocab_size: int) -> list[tuple[list[int], int]]:
    """Returns the throughput workload: each request's prompt and output length."""
    random, lengths = Random(0), context.pick((100, 1024), (2, 3))
    return [
        (random.choices(range(vocab_size), k=length), random.randint(*lengths))
        for length in [random.randint(*lengths) for _ in range(context.pick(256, 2))]
    ]


def throughput(context: StepContext) -> None:
    """Measures output tokens a second over a full batch of requests, and what sampling costs."""
    folder, blocks = context.model_folder("qwen3-0.6b"), context.pick(18000, 16)  # all requests fit
    with context.engine(folder, num_kv_blocks=blocks) as engine, context.alone():
        _report_ops(engine)
        requests, produced = _requests(context, engine.config.spec.vocab_size), 0
        start = perf_counter()
        for index, (prompt, length) in enumerate(requests):
            params = sdk.SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
            engine.add(Request(index, prompt, params))
        while engine.has_work:
            produced += sum(len(update.token_ids) for update in engine.step())
        report("output tokens/s", produced / (perf_counter() - start), at_least=20000)
        report("graph misses", engine.stats().graph_misses, at_most=0)
        prompts = [prompt for prompt, _ in requests]
        _profile_decode("decode", engine, prompts, context)
        _report_sampling(engine, prompts, context)


def throughput_of_transformers(context: StepContext) -> None:
    """Runs the same requests through transformers' continuous batching, warmup excluded."""
    device, precision = open_device(context.config(folder := context.model_folder("qwen3-0.6b")))
    config = transformers.AutoConfig.from_pretrained(folder)
    with device.torch_device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=precision.weights)
    requests, produced = _requests(context, config.vocab_size), 0
    sizes = {"num_blocks": 16, "max_batch_tokens": 32} if context.dry_run else {}
    with (
        model.eval().continuous_batching_context_manager(
            generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
        ) as manager,
        context.alone(),
    ):
        start = perf_counter()
        for prompt, length in requests:
            manager.add_request(prompt, max_new_tokens=length)
        for _ in requests:
            result = manager.get_result(timeout=100)
            if result is None or result.error:
                raise SystemExit(f"transformers gave up: {result and result.error}")
            produced += len(result.generated_tokens)
        report("output tokens/s", produced / (perf_counter() - start))


def _report_sampling(engine: Engine, prompts: list[list[int]], context: StepContext) -> None:
    """Times sampled and constrained decode against greedy decode.

    Random weights give nearly flat logits, which is the worst case for the filters.
    """
    kinds: dict[str, dict[str, Any]] = {
        "sampled": {"temperature": 0.8},
        "top-p": {"temperature": 0.8, "top_p": 0.9},
        "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
        # The even tokens. The mask is ready, so no grammar's work is timed.
        "constrained": {"constraint": FixedMask(engine.config.spec.vocab_size, b"\x55")},
    }

    def seconds(batch: int, **settings: Any) -> float:
        run = _steady_decode(engine, prompts[:batch], context.pick(60, 1), **settings)
        start = perf_counter()
        run()
        return perf_counter() - start

    for batch in context.pick((1, 256), (1,)):
        greedy = seconds(batch)
        for kind, settings in kinds.items():
            ratio = seconds(batch, **settings) / greedy
            report(f"{batch} {kind}, time over greedy's", ratio, at_most=1.1)


def attention(context: StepContext) -> None:
    """Times one attention layer of the 8B shape against its memory bound and FlashAttention.

    Only Ferrule's time includes rope and the KV write.
    """
    device, precision = open_device(config := context.config(context.model_folder("llama-3.1-8b")))
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    heads, kv_heads, size = (config.spec.config[name] for name in names)
    spec = sdk.AttentionSpec(
        num_heads=heads, num_kv_heads=kv_heads, head_size=size, scale=size**-0.5, block_size=16
    )
    ops = OpTable(device, precision, [TritonAttention])
    op, fp8 = (ops.get(sdk.Attention, replace(spec, kv_cache_type=each)) for each in (None, "fp8"))
    even, skewed = context.pick(([2048] * 64, [32768, *range(100, 1030, 30)]), ([20] * 2, [300, 5]))
    length = context.pick(8192, 16)
    shapes = [(1, count, length, size) for count in (heads, kv_heads, kv_heads)]
    q, k, v = (device.zeros(shape, precision.activations).normal_() for shape in shapes)

    def flash() -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    calls = {
        "even": attention_call(op, even, 1),
        "skewed": attention_call(op, skewed, 1),
        "fp8": attention_call(fp8, even, 1),
        "prompt": attention_call(op, [length], length),
        "flash": flash,
    }
    for call in calls.values():  # compiles, while the other steps do too
        call()
    with context.alone():
        bandwidth = copy_bandwidth(device, context)
        seconds = {n: seconds_on_device(device, call, context.repeats) for n, call in calls.items()}
    for name, lengths in ("even", even), ("skewed", skewed):
        bound = sum(lengths) * op.bytes_per_block() / 16 / bandwidth
        report(f"{name} decode, time over its bytes' cost", seconds[name] / bound, at_most=1.15)
    report("even decode, speed with FP8 KV over without", seconds["even"] / seconds["fp8"])
    report("prompt, speed over FlashAttention's", seconds["flash"] / seconds["prompt"], at_least=1)
