"""Lists the CUDA backend's ops. The rest, such as layer norm and gathers, are the portable ops."""

from typing import Any

from ferrule.backends.cuda import attention, latent, quantized, recurrent, rowwise, sampler
from ferrule.backends.cuda.linear import TiedEmbedding, TritonGatedMLP, TritonLinear
from ferrule.backends.cuda.moe import TritonExperts, TritonRouter
from ferrule.backends.cuda.triton_op import cautious_variant
from ferrule.backends.sdk import Op

_COMMON_OPS = [
    rowwise.TritonRMSNorm,
    rowwise.TritonAddRMSNorm,
    rowwise.TritonGatedActivation,
    rowwise.TritonRope,
    rowwise.TritonFillTokens,
    sampler.TritonSampler,
    sampler.TritonLogprobs,
    sampler.TritonPutSparseRows,
    attention.TritonPackedAttention,
    latent.TritonLatentAttention,
    recurrent.TritonShortConv,
    recurrent.TritonLinearAttention,
    TritonRouter,
    quantized.QuantizedLinear,
    quantized.QuantizedGatedMLP,
    quantized.QuantizedExperts,
    quantized.QuantizedEmbedding,
]
_TORCH_OPS = [latent.TorchHeadLinear, rowwise.TorchMultiply]
_FLOAT_OPS = [TritonLinear, TritonGatedMLP, TritonExperts]
_INT8_OPS = [quantized.Int8Linear, quantized.Int8GatedMLP, quantized.Int8Experts]

ATTENTIONS = [attention.TritonAttention, cautious_variant(attention.TritonAttention)]


def list_ops(*, int8: bool = False) -> list[type[Op[Any, Any]]]:
    """Returns every op class but paged attention, each with its slower fallback variant.

    With `int8`, the ops that take matrices of floats quantise them.
    """
    triton_ops: list[Any] = [*_COMMON_OPS, *(_INT8_OPS if int8 else _FLOAT_OPS)]
    torch_ops: list[Any] = [*_TORCH_OPS, *([] if int8 else [TiedEmbedding])]
    return [*torch_ops, *triton_ops, *map(cautious_variant, triton_ops)]
