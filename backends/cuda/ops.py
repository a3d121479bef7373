"""The backend's ops. The rest, such as layer norm and gathers, are the portable library calls."""

from typing import Any

from ferrule.backends.cuda import attention, rows, sampler
from ferrule.backends.cuda.experts import TritonExperts
from ferrule.backends.cuda.int8 import TritonInt8Linear
from ferrule.backends.cuda.linear import TiedEmbedding, TritonGatedMLP, TritonLinear
from ferrule.backends.cuda.op import cautious_twin
from ferrule.backends.sdk import Op

_ALWAYS = [
    rows.TritonRMSNorm,
    rows.TritonAddRMSNorm,
    rows.TritonGatedActivation,
    rows.TritonFillTokens,
    sampler.TritonSampler,
    sampler.TritonLogprobs,
    sampler.TritonPutSparseRows,
    attention.TritonPackedAttention,
    TritonExperts,
]

ATTENTIONS = [attention.TritonAttention, cautious_twin(attention.TritonAttention)]


def list_ops(*, quantized: bool) -> list[type[Op[Any, Any]]]:
    """All but attention."""
    products = [TritonInt8Linear] if quantized else [TritonLinear, TritonGatedMLP]
    tuned: list[Any] = [*_ALWAYS, *products]
    return [*([] if quantized else [TiedEmbedding]), *tuned, *map(cautious_twin, tuned)]
