"""The backend SDK: all that a backend imports from Ferrule. It loads no device runtime."""

from ferrule.backends.array_device import ArrayDevice
from ferrule.backends.host_memory import total_and_free_bytes
from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.buckets import bucket_sizes, decode_buckets, full_table_width
from ferrule.core.config import (
    DenseSpec,
    EngineConfig,
    FloatType,
    ModelSpec,
    PoolingSpec,
    Quantization,
)
from ferrule.core.contract.arrays import Array, ArrayRuntime
from ferrule.core.contract.attention import (
    Attention,
    AttentionBatch,
    AttentionParams,
    AttentionSpec,
    PagedMeta,
    UnfusedAttention,
    pad,
)
from ferrule.core.contract.backend import (
    CONTRACT_VERSION,
    Backend,
    BackendOptions,
    Capabilities,
    Defaults,
    Probe,
    Settings,
)
from ferrule.core.contract.collectives import Collectives, Placement
from ferrule.core.contract.device import (
    Device,
    Download,
    DType,
    HostArray,
    MemoryReading,
    Peaks,
    Precision,
    numpy_type,
)
from ferrule.core.contract.executor import Executor, ExecutorCounters, MemoryPlan, PendingStep
from ferrule.core.contract.fused import (
    MLP,
    AddLayerNorm,
    AddRMSNorm,
    GatedMLP,
    GatedMLPSpec,
    MLPSpec,
)
from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey, StepFunction, StepShape
from ferrule.core.contract.model import Model, ModelTraits, TokenBatch, Weights
from ferrule.core.contract.ops import (
    Activation,
    Add,
    Embedding,
    EmbeddingSpec,
    GatedActivation,
    Linear,
    LinearSpec,
    NormSpec,
    Op,
    Ops,
    OpT,
    RMSNorm,
    Rope,
    TakeRows,
)
from ferrule.core.contract.optional import (
    Activate,
    ActivateSpec,
    Experts,
    ExpertsSpec,
    LayerNorm,
    LocalTokens,
    MeanRows,
    PackedAttention,
    PackedAttentionSpec,
    TokenRange,
)
from ferrule.core.contract.sampler import (
    FillTokens,
    LogprobRows,
    Logprobs,
    LogprobsSpec,
    PutRow,
    Sampler,
    SamplingRows,
    SlotState,
)
from ferrule.core.contract.slot_rows import PutSparseRows, SparseRows
from ferrule.core.contract.tuning import TuningContext
from ferrule.core.contract.warmup import CAPTURE_ORDER, WarmupContext, WarmupTask
from ferrule.core.disk_cache import cache_folder, write_atomically
from ferrule.core.errors import BackendError, ConfigError, ModelError
from ferrule.core.gc_control import gc_paused
from ferrule.core.hooks import hookimpl
from ferrule.core.host import usable_cores
from ferrule.core.limits import StepLimits
from ferrule.core.plan import Admission, Row, StepOutput, StepPlan
from ferrule.core.plugins import Plugins
from ferrule.core.request import TokenLogprobs
from ferrule.core.sampling import SamplingParams
from ferrule.core.tree import Tree, leaves, map_leaves

__all__ = [
    "CAPTURE_ORDER",
    "CONTRACT_VERSION",
    "MLP",
    "Activate",
    "ActivateSpec",
    "Activation",
    "Add",
    "AddLayerNorm",
    "AddRMSNorm",
    "Admission",
    "Array",
    "ArrayDevice",
    "ArrayRuntime",
    "Attention",
    "AttentionBatch",
    "AttentionParams",
    "AttentionSpec",
    "Backend",
    "BackendError",
    "BackendOptions",
    "Capabilities",
    "Collectives",
    "ConfigError",
    "DType",
    "Defaults",
    "DenseSpec",
    "Device",
    "Download",
    "Embedding",
    "EmbeddingSpec",
    "EngineConfig",
    "Executor",
    "ExecutorCounters",
    "Experts",
    "ExpertsSpec",
    "FillTokens",
    "FloatType",
    "GatedActivation",
    "GatedMLP",
    "GatedMLPSpec",
    "Graph",
    "GraphCapturer",
    "GraphKey",
    "HostArray",
    "LayerNorm",
    "Linear",
    "LinearSpec",
    "LocalTokens",
    "LogprobRows",
    "Logprobs",
    "LogprobsSpec",
    "MLPSpec",
    "MeanRows",
    "MemoryPlan",
    "MemoryReading",
    "Model",
    "ModelError",
    "ModelSpec",
    "ModelTraits",
    "NormSpec",
    "Op",
    "OpT",
    "Ops",
    "PackedAttention",
    "PackedAttentionSpec",
    "PagedMeta",
    "Peaks",
    "PendingStep",
    "Placement",
    "Plugins",
    "PoolingSpec",
    "Precision",
    "Probe",
    "PutRow",
    "PutSparseRows",
    "Quantization",
    "RMSNorm",
    "Rope",
    "Row",
    "RunnerBackend",
    "Sampler",
    "SamplingParams",
    "SamplingRows",
    "Settings",
    "SlotState",
    "SparseRows",
    "StepFunction",
    "StepLimits",
    "StepOutput",
    "StepPlan",
    "StepShape",
    "TakeRows",
    "TokenBatch",
    "TokenLogprobs",
    "TokenRange",
    "Tree",
    "TuningContext",
    "UnfusedAttention",
    "WarmupContext",
    "WarmupTask",
    "Weights",
    "bucket_sizes",
    "cache_folder",
    "decode_buckets",
    "full_table_width",
    "gc_paused",
    "hookimpl",
    "leaves",
    "map_leaves",
    "numpy_type",
    "pad",
    "total_and_free_bytes",
    "usable_cores",
    "write_atomically",
]
