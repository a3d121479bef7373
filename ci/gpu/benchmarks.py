"""Speed on seeded random weights, in bfloat16, beside the card's own limits."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import count
from random import Random
from time import perf_counter
from typing import Any

import torch
import transformers

from ci.gpu.scale import Scale, open_device, report
from ci.gpu.timing import copy_bandwidth, report_profile
from ferrule.backends import sdk
from ferrule.backends.cuda.attention import TritonAttention
from ferrule.backends.cuda.timing import seconds_on_device
from ferrule.backends.cuda.workloads import attention_call
from ferrule.backends.runner import tuning
from ferrule.backends.runner.op_table import OpTable
from ferrule.backends.runner.warmup import FixedMask
from ferrule.bench.cost import DecoderCosts
from ferrule.bench.workloads import Workload, time_workload
from ferrule.core.engine import Engine
from ferrule.core.request import Request

_request_ids = count(10**6)


def machine(scale: Scale) -> None:
    device, _ = open_device(scale.config(scale.folder("smollm2-135m")))
    report("device", device.describe())
    report("versions", {name: version(name) for name in ("torch", "triton", "transformers")})
    report("copy GB/s", copy_bandwidth(device, scale) / 1e9)
    side = scale.pick(8192, 32)
    square = device.zeros((side, side), "bfloat16").normal_()
    seconds = seconds_on_device(device, lambda: square @ square, scale.repeats)
    report("bfloat16 TFLOP/s", 2 * side**3 / seconds / 1e12)


def one_stream(
    scale: Scale,
    shape: str,
    *,
    share: float | None = None,
    prompt_ms: float | None = None,
    layers: int | None = None,
    **options: Any,
) -> None:
    """Decode, then a long prompt, each with its profile. `share` and `prompt_ms` are targets."""
    folder = scale.folder(shape, **{"num_hidden_layers": layers} if layers else {})
    config = scale.config(folder, **options)
    device, precision = open_device(config)
    bandwidth = copy_bandwidth(device, scale)
    layout = sdk.Plugins.discover().model(config.spec.architecture).layout(config.spec.config)
    costs = DecoderCosts(layout, config.spec.vocab_size, precision)
    decode = Workload("decode", 1, 4, scale.pick(257, 3), timed="decode")
    prompt = Workload("prompt", 1, scale.pick(8192, 8), 1, timed="prompt")
    with scale.engine(folder, **options) as engine:
        report("ops", engine.executor.describe()["ops"])
        seconds = _best_time(engine, decode, scale)
        report("decode tokens/s", decode.counted_tokens / seconds)
        reached = costs.of(decode).bytes_read / seconds / bandwidth
        report("share of copy bandwidth", reached, **{"at_least": share} if share else {})
        milliseconds = 1e3 * _best_time(engine, prompt, scale)
        report("prompt ms", milliseconds, **{"at_most": prompt_ms} if prompt_ms else {})
        _profile_decode(engine, [[1, 2]], scale)
        report_profile("prompt", device, partial(time_workload, engine, prompt), steps=1)


def tune(scale: Scale) -> None:
    config = scale.config(scale.folder("llama-3.2-1b"), **tuned(scale))
    lines = []
    for line in tuning.tune(config, sdk.Plugins.discover()):
        print(line)
        lines.append(line)
    report("candidates timed", sum(line.endswith("µs") for line in lines))
    report("candidates refused", sum(": refused" in line for line in lines), at_most=0)


def tuned(scale: Scale) -> dict[str, Any]:
    return {"backend_options": {"tiles": str(scale.results / "tiles.json")}}


def _best_time(engine: Engine, workload: Workload, scale: Scale) -> float:
    return min(time_workload(engine, workload) for _ in range(min(3, scale.repeats)))


def _steady_decode(
    engine: Engine, prompts: list[list[int]], steps: int, constraint: Any = None, **settings: Any
) -> Callable[[], None]:
    """Runs the prompts, and returns what then takes `steps` decode steps and drops the requests."""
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


def _profile_decode(engine: Engine, prompts: list[list[int]], scale: Scale) -> None:
    steps = 2 * scale.repeats
    report_profile("decode", engine.executor.device, _steady_decode(engine, prompts, steps), steps)


def _requests(scale: Scale, vocab_size: int) -> list[tuple[list[int], int]]:
    """Each a prompt and the length of its output."""
    random, lengths = Random(0), scale.pick((100, 1024), (2, 3))
    return [
        (random.choices(range(vocab_size), k=length), random.randint(*lengths))
        for length in [random.randint(*lengths) for _ in range(scale.pick(256, 2))]
    ]


def throughput(scale: Scale) -> None:
    with scale.engine(scale.folder("qwen3-0.6b")) as engine:
        requests, produced = _requests(scale, engine.config.spec.vocab_size), 0
        began = perf_counter()
        for index, (prompt, length) in enumerate(requests):
            params = sdk.SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
            engine.add(Request(index, prompt, params))
        while engine.has_work:
            produced += sum(len(update.token_ids) for update in engine.step())
        report("output tokens/s", produced / (perf_counter() - began), at_least=20000)
        report("graph misses", engine.stats().graph_misses, at_most=0)
        _profile_decode(engine, [prompt for prompt, _ in requests], scale)


def throughput_of_transformers(scale: Scale) -> None:
    """The same requests through its continuous batching, with its own warmup left out."""
    device, precision = open_device(scale.config(folder := scale.folder("qwen3-0.6b")))
    config = transformers.AutoConfig.from_pretrained(folder)
    with device.torch_device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=precision.weights)
    requests, produced = _requests(scale, config.vocab_size), 0
    sizes = {"num_blocks": 16, "max_batch_tokens": 32} if scale.is_dry else {}
    with model.eval().continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
    ) as manager:
        began = perf_counter()
        for prompt, length in requests:
            manager.add_request(prompt, max_new_tokens=length)
        for _ in requests:
            result = manager.get_result(timeout=100)
            if result is None or result.error:
                raise SystemExit(f"transformers gave up: {result and result.error}")
            produced += len(result.generated_tokens)
        report("output tokens/s", produced / (perf_counter() - began))


def sampling(scale: Scale) -> None:
    """Random weights give nearly flat logits, which is the worst case for the filters."""
    with scale.engine(scale.folder("qwen3-0.6b")) as engine:
        vocab_size, steps = engine.config.spec.vocab_size, scale.pick(100, 1)
        prompts = [prompt for prompt, _ in _requests(scale, vocab_size)]
        kinds: dict[str, dict[str, Any]] = {
            "sampled": {"temperature": 0.8},
            "top-p": {"temperature": 0.8, "top_p": 0.9},
            "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
            # The even tokens. The mask is ready, so no grammar's work is timed.
            "constrained": {"constraint": FixedMask(vocab_size, b"\x55")},
        }

        def seconds(batch: int, **settings: Any) -> float:
            run = _steady_decode(engine, prompts[:batch], steps, **settings)
            began = perf_counter()
            run()
            return perf_counter() - began

        for batch in scale.pick((1, 256), (1,)):
            greedy = seconds(batch)
            for kind, settings in kinds.items():
                ratio = seconds(batch, **settings) / greedy
                report(f"{batch} {kind}, time over greedy's", ratio, at_most=1.1)


def attention(scale: Scale) -> None:
    """One layer of the 8B shape. Only Ferrule's time includes rope and the KV write."""
    device, precision = open_device(config := scale.config(scale.folder("llama-3.1-8b")))
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    heads, kv_heads, size = (config.spec.config[name] for name in names)
    spec = sdk.AttentionSpec(
        num_heads=heads, num_kv_heads=kv_heads, head_size=size, scale=size**-0.5, block_size=16
    )
    op = OpTable(device, precision, [TritonAttention]).get(sdk.Attention, spec)
    bandwidth = copy_bandwidth(device, scale)

    def seconds(lengths: list[int], new_tokens: int) -> float:
        return seconds_on_device(device, attention_call(op, lengths, new_tokens), scale.repeats)

    def over_its_bytes(lengths: list[int]) -> float:
        return seconds(lengths, 1) / (sum(lengths) * op.bytes_per_block() / 16 / bandwidth)

    even, skewed = scale.pick(([2048] * 64, [32768, *range(100, 1030, 30)]), ([20] * 2, [300, 5]))
    report("even decode, time over its bytes' cost", over_its_bytes(even), at_most=1.15)
    report("skewed decode, time over its bytes' cost", over_its_bytes(skewed), at_most=1.15)

    length = scale.pick(8192, 16)
    shapes = [(1, count, length, size) for count in (heads, kv_heads, kv_heads)]
    q, k, v = (device.zeros(shape, precision.activations).normal_() for shape in shapes)
    flash = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        theirs = seconds_on_device(device, lambda: flash(q, k, v, enable_gqa=True), scale.repeats)
    report("prompt, speed over FlashAttention's", theirs / seconds([length], length), at_least=1)
