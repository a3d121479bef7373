"""Lists the CUDA backend's ops. The rest, such as layer norm and gathers, are the portable ops."""

from typing import Any

from ferrule.backends.cuda import attention, rowwise, sampler
from ferrule.backends.cuda.int8 import TritonInt8Linear
from ferrule.backends.cuda.linear import TiedEmbedding, TritonGatedMLP, TritonLinear
from ferrule.backends.cuda.moe import TritonExperts
from ferrule.backends.cuda.triton_op import cautious_variant
from ferrule.backends.sdk import Op

_COMMON_OPS = [
    rowwise.TritonRMSNorm,
    rowwise.TritonAddRMSNorm,
    rowwise.TritonGatedActivation,
    rowwise.TritonFillTokens,
    sampler.TritonSampler,
    sampler.TritonLogprobs,
    sampler.TritonPutSparseRows,
    attention.TritonPackedAttention,
    TritonExperts,
]

ATTENTIONS = [attention.TritonAttention, cautious_variant(attention.TritonAttention)]


def list_ops(*, quantized: bool) -> list[type[Op[Any, Any]]]:
    """Returns every op class but paged attention, each with its slower fallback variant."""
    matmuls = [TritonInt8Linear] if quantized else [TritonLinear, TritonGatedMLP]
    triton_ops: list[Any] = [*_COMMON_OPS, *matmuls]
    return [
        *([] if quantized else [TiedEmbedding]),
        *triton_ops,
        *map(cautious_variant, triton_ops),
    ]
