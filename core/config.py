"""An engine's configuration: frozen data that is sent whole to every worker."""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

from ferrule.core.block_sizes import MAX_BLOCK_SIZE
from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated
from ferrule.core.weight_format import FloatType as FloatType
from ferrule.core.weight_format import WeightFormat

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid", "identity"]
Quantization = Annotated[str, StringConstraints(to_lower=True, min_length=1)]
"""The name of a quantisation scheme, such as "int8". Plugins may add any."""
KVCacheType = Literal["fp8"]
Task = Literal["generate", "embed", "score", "classify"]

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class DenseSpec(_Frozen):
    """A linear layer and its activation, applied to a pooling model's pooled rows."""

    name: str
    """The layer's name in the checkpoint, without `.weight` or `.bias`."""
    in_features: int = Field(gt=0)
    out_features: int = Field(gt=0)
    activation: Activation
    bias: bool = True
    weight_files: tuple[str, ...] = ()
    """The files that hold the layer's tensors, if they are not among the model's."""
    norm: str | None = None
    """The name of a layer norm that follows the activation, if one does."""
    norm_eps: float = 1e-5
    norm_bias: bool = True


class PoolingSpec(_Frozen):
    """How an embedder, a reranker or a classifier turns a prompt into one row of numbers."""

    task: Literal["embed", "score", "classify"]
    mode: Literal["mean", "cls", "last"]
    causal: bool
    """Whether attention is causal. If not, the model is an encoder and keeps no KV."""
    layers: tuple[DenseSpec, ...] = ()
    normalize: bool = False
    lowercase: bool = False
    """Whether the frontend lowercases text before it tokenizes it."""
    prompt: str = ""
    """Text that the frontend puts before each input."""
    dimensions: int | None = None
    """How many leading values of an embedding the frontend keeps, unless a request says."""
    score_activation: Activation = "identity"
    """The function with which the frontend turns a reranker's logit into its score."""


class QuantizationSpec(_Frozen):
    """Which of a model's matrices are quantised, and what decodes or quantises them."""

    method: str
    """The name of a `CheckpointFormat`, "gguf", or with `at_load` the name of a `Quantizer`."""
    at_load: bool = False
    config: dict[str, Any] = {}
    """The checkpoint's `quantization_config`."""
    formats: dict[str, WeightFormat | None] = {}
    """The format of each stored matrix, by name. None for one that is read as floats."""
    block_format: WeightFormat | None = None
    """The format to give the matrices of every block, if they are dummies or quantised at load."""


class ModelSpec(_Frozen):
    """A checkpoint's description as plain data, so that workers need not import transformers."""

    architecture: str
    config: dict[str, Any]
    """`config.json` with the architecture's defaults filled in."""
    weight_files: tuple[str, ...]
    dtype: FloatType
    vocab_size: int = Field(gt=0)
    max_length: int = Field(gt=0)
    eos_token_ids: tuple[int, ...] = ()
    short_context: int | None = None
    """The sequence length past which all KV must be recomputed, as longrope requires."""
    pooling: PoolingSpec | None = None
    checks_weights: bool = True
    """Whether loading refuses a NaN or infinite weight. The conformance suite turns it off."""
    quantization: QuantizationSpec | None = None
    transformers_config: dict[str, Any] | None = None
    """The whole of `config.json` if transformers' own modeling code runs the model, else None."""

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def keeps_kv(self) -> bool:
        return self.pooling is None or self.pooling.causal

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether pooling reads every position, which rules out chunking and prefix caching."""
        return self.pooling is not None and not (self.keeps_kv and self.pooling.mode == "last")


class EngineOptions(Validated):
    """The user's engine options. Each is a flag and a keyword of `LLM`; None means automatic."""

    model: str = Field(min_length=1, description="A Hugging Face name, a folder or a GGUF file.")
    revision: str | None = Field(default=None, description="The Hub branch, tag or commit.")
    download_dir: str | None = Field(
        default=None, min_length=1, description="The Hub's cache. Default: HF_HUB_CACHE."
    )
    hf_overrides: dict[str, Any] = Field(
        default_factory=dict, description="A JSON object to merge into the model's config.json."
    )
    model_impl: Literal["auto", "ferrule", "transformers"] = Field(
        default="auto",
        description="Whose modeling code runs; auto takes transformers' if Ferrule has none.",
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        default="auto", description="Refuse a checkpoint that does not do this."
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        default="auto", description="Refuse a checkpoint that does not pool in this way."
    )
    task: Literal["auto", "generate", "embed", "embedding", "score", "classify"] = Field(
        default="auto", description="vLLM's earlier flag for --runner and --convert."
    )
    device: str = Field(default="auto", description="The backend; `ferrule devices` lists them.")
    backend_options: dict[str, Any] = Field(
        default_factory=dict, description="Options that the chosen backend defines."
    )
    attention_backend: str | None = Field(
        default=None,
        description="The attention implementation, by name. Default: the best that fits.",
    )
    dtype: Literal["auto", FloatType] = Field(
        default="auto",
        description="The type that weights are held in; auto lets the backend choose.",
    )
    quantization: Quantization | None = Field(
        default=None,
        description="Quantise the matrices at load: int4, fp8, int8, int16 or a plugin's name. "
        "A quantised checkpoint needs no flag. Default: keep their size, though with --dtype auto "
        "a backend may hold bfloat16 as int16.",
    )
    kv_cache_dtype: Literal["auto", KVCacheType] = Field(
        default="auto", description="fp8 halves the KV cache; auto lets the backend choose."
    )
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = Field(
        default="auto", description="dummy makes seeded random weights and reads none."
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        lt=2**31,
        description="Most tokens of prompt plus output. Default: the most that fit.",
    )
    max_num_seqs: int | None = Field(
        default=None,
        ge=1,
        le=2**16,
        description="Most sequences in one step. Default: the backend's.",
    )
    max_num_batched_tokens: int | None = Field(
        default=None, ge=1, le=2**20, description="Most tokens in one step. Default: the backend's."
    )
    max_logprobs: int = Field(
        default=20, ge=1, lt=2**31, description="Most top logprobs that a request may ask for."
    )
    block_size: int | None = Field(
        default=None,
        ge=1,
        le=MAX_BLOCK_SIZE,
        description="Tokens in a KV block. Default: the backend's.",
    )
    num_kv_blocks: int | None = Field(
        default=None, ge=1, lt=2**31, description="KV cache blocks; skips memory planning."
    )
    kv_cache_memory_bytes: int | None = Field(
        default=None, ge=1, lt=2**63, description="KV cache bytes; skips memory planning."
    )
    gpu_memory_utilization: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="The fraction of an accelerator's memory that the engine may use.",
    )
    enable_prefix_caching: bool = Field(
        default=True, description="Reuse the KV of shared prefixes."
    )
    async_scheduling: bool | None = Field(
        default=None,
        description="Launch a step before the last one is read. Default: the backend's.",
    )
    enforce_eager: bool = Field(default=False, description="Capture no graphs.")
    seed: int | None = Field(
        default=None,
        ge=0,
        lt=2**64,
        description="Seeds the requests that bring no seed. Default: random.",
    )
    tensor_parallel_size: int = Field(
        default=1, ge=1, le=1024, description="Shard the model across this many devices."
    )
    data_parallel_size: int = Field(
        default=1, ge=1, le=1024, description="Run this many copies of the engine."
    )
    nnodes: int = Field(default=1, ge=1, description="Machines that the model is sharded over.")
    node_rank: int = Field(default=0, ge=0, description="This machine's number; 0 takes requests.")
    master_addr: str = Field(
        default="127.0.0.1", min_length=1, description="Where the other machines reach node 0."
    )
    master_port: int = Field(default=29501, ge=1, le=65535, description="The port they meet at.")
    distributed_timeout_seconds: float = Field(
        default=600.0,
        gt=0,
        le=86_400,
        description="How long each phase of start-up may take under tensor parallelism.",
    )
    step_timeout_seconds: float = Field(
        default=300.0, gt=0, le=86_400, description="A step that takes longer is taken to hang."
    )

    @field_validator("nnodes")
    @classmethod
    def _check_nnodes(cls, nnodes: int, info: ValidationInfo) -> int:
        if (size := info.data.get("tensor_parallel_size", nnodes)) % nnodes:
            raise ValueError(f"{nnodes} nodes cannot share {size} ranks (--tensor-parallel-size)")
        if nnodes > 1 and info.data.get("data_parallel_size", 1) > 1:
            raise ValueError(
                "replicas (--data-parallel-size) run on one machine; "
                "start a server for each, behind a load balancer"
            )
        return nnodes

    @field_validator("node_rank")
    @classmethod
    def _check_node_rank(cls, node_rank: int, info: ValidationInfo) -> int:
        if node_rank >= (nnodes := info.data.get("nnodes", node_rank + 1)):
            raise ValueError(f"it must be less than --nnodes, which is {nnodes}")
        return node_rank

    @field_validator("kv_cache_memory_bytes")
    @classmethod
    def _check_one_pool_size(cls, size: int | None, info: ValidationInfo) -> int | None:
        if size is not None and info.data.get("num_kv_blocks") is not None:
            raise ValueError("give either this or num_kv_blocks, not both")
        return size

    @field_validator("hf_overrides", mode="before")
    @classmethod
    def _parse_hf_overrides(cls, overrides: object) -> object:
        try:
            parsed = json.loads(overrides if isinstance(overrides, str) else json.dumps(overrides))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        if not isinstance(parsed, dict):
            raise ValueError('it must be a JSON object, such as {"rope_theta": 1000000}')
        return parsed

    @field_validator("model_impl", mode="before")
    @classmethod
    def _normalize_model_impl(cls, name: object) -> object:
        return "ferrule" if (lower := str(name).lower()) == "vllm" else lower

    @field_validator("dtype", mode="before")
    @classmethod
    def _normalize_dtype(cls, dtype: object) -> str:
        name = str(dtype).removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _normalize_kv_cache_dtype(cls, dtype: object) -> str:
        return "fp8" if (name := str(dtype).lower()) == "fp8_e4m3" else name


class EngineConfig(EngineOptions):
    """The user's engine options together with the checkpoint that they name.

    `quantization` is left only if it names a backend's own scheme. Any other is in the spec.
    """

    spec: ModelSpec


def caches_prefixes(config: EngineConfig) -> bool:
    """Whether prefix caching is both asked for and possible with this model."""
    return config.enable_prefix_caching and not config.spec.needs_whole_prompts


def check_tensor_parallel_size(options: EngineOptions, allowed: tuple[int, ...]) -> None:
    """Raises `ConfigError` unless `--tensor-parallel-size` is one that the model allows."""
    if options.tensor_parallel_size not in allowed:
        raise ConfigError(
            f"--tensor-parallel-size {options.tensor_parallel_size} does not fit this model; "
            f"the sizes that do are {', '.join(map(str, allowed))}"
        )
