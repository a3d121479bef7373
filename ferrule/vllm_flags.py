"""The flags that vLLM has and Ferrule lacks. Each is ignored with a log line, or refused.

The command line, its YAML file and the keywords of `LLM` are all checked against this table.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

_Nargs = Literal["switch", "one", "several"]


@dataclass(frozen=True, slots=True)
class VllmOnlyFlag:
    """A flag that only vLLM has, and the values of it that Ferrule can safely ignore."""

    spellings: tuple[str, ...]
    explanation: str
    nargs: _Nargs
    """How many values it takes. A switch has the value True, and its `--no-` form False."""
    is_harmless: Callable[[object], bool]
    """Whether Ferrule gives the replies that the value asks for."""

    @property
    def name(self) -> str:
        """The flag as a keyword of `LLM`."""
        return self.spellings[0][2:].replace("-", "_")

    def accepts(self, value: object) -> bool:
        if isinstance(value, str):  # on a command line, 0 and {} arrive as text
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        return self.is_harmless(value)


def _ignored(spellings: str, explanation: str, nargs: _Nargs = "switch") -> list[VllmOnlyFlag]:
    return _flags(spellings, explanation, nargs, lambda _: True)


def _refused(spellings: str, explanation: str, *unless: object) -> list[VllmOnlyFlag]:
    nargs: _Nargs = "switch" if unless and isinstance(unless[0], bool) else "one"
    return _flags(spellings, explanation, nargs, lambda value: value in unless)


def _flags(
    spellings: str, explanation: str, nargs: _Nargs, is_harmless: Callable[[object], bool]
) -> list[VllmOnlyFlag]:
    """Makes a flag of each word in `spellings`. A slash separates the spellings of one flag."""
    return [
        VllmOnlyFlag(tuple(flag.split("/")), explanation, nargs, is_harmless)
        for flag in spellings.split()
    ]


def _names_only_a_backend(config: object) -> bool:
    return isinstance(config, dict) and config.keys() <= {"backend"}


_NO_COMPILER = "nothing goes through torch.compile, and the backend chooses which graphs to capture"
_NO_MEDIA = "only text is read, and a request with an image or a sound is refused"
_NO_LORA = "adapters are not supported; merge one into the weights"
_NO_LOGS = "prompts and replies are never logged; log them in a proxy"
_ONE_SCHEDULER = "the scheduler divides each step's tokens by itself"
_ONE_GRAMMAR = "llguidance enforces every grammar"

# A flag of Ferrule's own with the same spelling takes the place of an entry here.
VLLM_ONLY_FLAGS = (
    *_ignored("--enable-auto-tool-choice", "calls are parsed whenever a request has tools"),
    *_ignored("--enable-reasoning", "reasoning is split off as --reasoning-parser says"),
    *_ignored("--enable-prompt-tokens-details", "usage always counts cached tokens"),
    *_ignored("--disable-log-stats", "statistics are never logged; /metrics has them"),
    *_ignored("--disable-log-requests", "prompts are never logged"),
    *_ignored("--max-log-len", "prompts are never logged", "one"),
    *_ignored("--log-level", "the log holds the start-up report and any faults", "one"),
    *_ignored("--use-tqdm-on-load", "loading shows no progress bar"),
    *_ignored("--headless", "only node 0 serves HTTP; see --node-rank"),
    *_ignored("--api-server-count/-asc", "one process serves HTTP", "one"),
    *_ignored("--disable-frontend-multiprocessing", "the server's engine is always a process"),
    *_ignored("--served-model-name", "only the server names its model", "several"),
    *_ignored("--disable-fastapi-docs", "there are no documentation pages"),
    *_ignored("--disable-custom-all-reduce", "all-reduce always goes through NCCL or gloo"),
    *_ignored("--enable-expert-parallel/-ep", "--tensor-parallel-size shards each expert"),
    *_ignored(
        "--trust-remote-code",
        "a checkpoint's code never runs, and a checkpoint that needs it is refused",
    ),
    *_ignored("--code-revision", "a checkpoint's code never runs", "one"),
    *_ignored("--swap-space --preemption-mode", "a preempted request is recomputed", "one"),
    *_ignored("--scheduling-policy", "requests run by priority, then by arrival", "one"),
    *_ignored(
        "--num-scheduler-steps --long-prefill-token-threshold --max-num-partial-prefills "
        "--max-long-partial-prefills",
        _ONE_SCHEDULER,
        "one",
    ),
    *_ignored("--stream-interval", "each token is sent as it comes", "one"),
    *_ignored(
        "--use-v2-block-manager --disable-hybrid-kv-cache-manager --disable-cascade-attn",
        "there is one way of keeping the KV cache",
    ),
    *_ignored(
        "--max-seq-len-to-capture --max-cudagraph-capture-size --compilation-config/-cc "
        "--optimization-level/-O --performance-mode",
        _NO_COMPILER,
        "one",
    ),
    *_ignored("--cudagraph-capture-sizes --cuda-graph-sizes", _NO_COMPILER, "several"),
    *_ignored("--enable-flashinfer-autotune", "the backend chooses its kernels"),
    *_ignored(
        "--safetensors-load-strategy --max-parallel-loading-workers",
        "there is one way of reading weights",
        "one",
    ),
    *_ignored("--guided-decoding-backend", _ONE_GRAMMAR, "one"),
    *_ignored(
        "--language-model-only --skip-mm-profiling --disable-mm-preprocessor-cache", _NO_MEDIA
    ),
    *_ignored(
        "--limit-mm-per-prompt --mm-processor-kwargs --mm-processor-cache-gb "
        "--mm-processor-cache-type --mm-encoder-tp-mode --media-io-kwargs "
        "--allowed-local-media-path",
        _NO_MEDIA,
        "one",
    ),
    *_ignored("--max-loras --max-lora-rank --max-cpu-loras", _NO_LORA, "one"),
    *_refused(
        "--enable-chunked-prefill",
        "long prompts always run in chunks; raise --max-num-batched-tokens to make them larger",
        True,
    ),
    *_refused("--enable-log-requests --enable-log-outputs", _NO_LOGS, False),
    *_refused("--enable-lora", _NO_LORA, False),
    *_flags("--lora-modules", _NO_LORA, "several", lambda _: False),
    *_refused("--enable-sleep-mode", "an engine keeps its memory until it is closed", False),
    *_refused("--enable-prompt-embeds", "a prompt is text or token ids", False),
    *_refused("--disable-sliding-window", "a model attends as its config.json says", False),
    *_refused("--skip-tokenizer-init", "a tokenizer is always loaded; token ids work too", False),
    *_refused("--allow-credentials", "the API takes a key in a header, and no cookies", False),
    *_refused("--allowed-methods --allowed-headers", "an allowed origin may send any", ["*"]),
    *_refused("--enable-force-include-usage", "a stream asks with stream_options", False),
    *_refused("--return-tokens-as-token-ids", "logprobs spell their tokens as text", False),
    *_refused("--pipeline-parallel-size/-pp", "a model's layers are not split across devices", 1),
    *_refused(
        "--decode-context-parallel-size/-dcp --prefill-context-parallel-size/-pcp",
        "a sequence is not split across devices",
        1,
    ),
    *_refused(
        "--distributed-executor-backend", "ranks are always processes; see --nnodes", "mp", "uni"
    ),
    *_refused("--tokenizer-mode", "the tokenizer is read from tokenizer.json", "auto", "hf"),
    *_refused("--config-format", "the config is read from config.json", "auto", "hf"),
    *_refused("--cpu-offload-gb", "all weights stay on the device", 0),
    *_refused("--hf-token", "the Hub's token is read from HF_TOKEN, or `hf auth login`", "", True),
    *_refused(
        "--rope-scaling --rope-theta",
        "give it in --hf-overrides, under the key rope_scaling or rope_theta",
        {},
    ),
    *_refused(
        "--pooler-config --override-pooler-config",
        "a checkpoint pools as its modules.json says; edit that in a copy of its folder",
        {},
    ),
    *_refused(
        "--speculative-config/-sc", "speculative decoding is not supported; leave it out", {}
    ),
    *_refused("--logprobs-mode", "logprobs are always the model's own", "raw_logprobs"),
    *_refused("--response-role", "a reply's role is always assistant", "assistant"),
    *_refused(
        "--chat-template-content-format", "a template gets content as a string", "auto", "string"
    ),
    *_flags(
        "--structured-outputs-config",
        f"{_ONE_GRAMMAR}, with settings of its own",
        "one",
        _names_only_a_backend,
    ),
)

VLLM_BATCH_FLAGS = (
    *_ignored("--output-tmp-dir", "results go straight to the output file", "one"),
    *_ignored("--url", "a batch opens no port", "one"),
    *_refused("--enable-metrics", "a batch opens no port; it logs its progress", False),
)
"""The flags that only `vllm run-batch` has."""
