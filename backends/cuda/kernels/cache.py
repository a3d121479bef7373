"""The kernels of rope: alone, and in one launch with QK-norm and the KV cache's write."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.fp8 import encode_fp8, fp8_scale, magnitude_bits
from ferrule.backends.cuda.kernels.pdl import pdl_wait


@triton.jit
def cache_index(
    block: tl.tensor,
    head: tl.tensor,
    offset: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns the int64 index of a key or value among a cache's [blocks, KV_HEADS, BLOCK_SIZE]."""
    return (block.to(tl.int64) * KV_HEADS + head) * BLOCK_SIZE + offset


@triton.jit
def _copy_heads(
    targets: tl.tensor,
    scales: tl.tensor,
    index: tl.tensor,
    sources: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    live: tl.tensor,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    NORM: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    """Copies the heads that `sources` point at to each `index` of `targets`, with norm and rope.

    Unless `scales` is None, the heads are rounded to FP8, and it gets the scale of each.
    """
    feature = tl.arange(0, PADDED_HALF)[None, :]
    mask = live[:, None] & (feature < HALF)
    first = tl.load(sources[:, None] + feature, mask, 0.0).to(tl.float32)
    second = tl.load(sources[:, None] + HALF + feature, mask, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= scale * tl.load(norm + feature, feature < HALF, 0.0)
        second *= scale * tl.load(norm + HALF + feature, feature < HALF, 0.0)
    if ROTATE:
        cos = tl.load(angles[:, None] + feature, mask, 0.0)
        sin = tl.load(angles[:, None] + HALF + feature, mask, 0.0)
        rotated = first * cos - second * sin
        second = second * cos + first * sin
        first = rotated
    if scales is not None:
        # Through the activations' type, as in `attend_tokens`, so that both give the same codes.
        first = first.to(sources.dtype.element_ty).to(tl.float32)
        second = second.to(sources.dtype.element_ty).to(tl.float32)
        scale = fp8_scale(tl.max(tl.maximum(magnitude_bits(first), magnitude_bits(second)), 1))
        tl.store(scales + index, scale, live)
        first, second = encode_fp8(first, scale[:, None]), encode_fp8(second, scale[:, None])
    heads = targets + index[:, None] * (2 * HALF)
    tl.store(heads + feature, first, mask)
    tl.store(heads + HALF + feature, second, mask)


@triton.jit(do_not_specialize=["tokens"])
def rotate_heads(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    rope_table: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes `x` with rope applied. A program handles ROWS heads."""
    pdl_wait(USE_PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, live = row // HEADS, row // HEADS < tokens
    angles = rope_table + tl.load(positions + token, live, 0).to(tl.int64) * HEAD_SIZE
    sources = x + token * stride + row % HEADS * HEAD_SIZE
    _copy_heads(
        out, None, row, sources, angles, None, None, live, HEAD_SIZE // 2, PADDED_HALF, False, True
    )


@triton.jit(do_not_specialize=["tokens"])
def rotate_and_cache(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    rope_table: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    kv_slots: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes rotated q to `queries`, and rotated k and plain v to the cache.

    A program handles ROWS heads: of q, k or v, as the grid's second axis says.
    """
    pdl_wait(USE_PDL)
    HALF: tl.constexpr = HEAD_SIZE // 2
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if tl.program_id(1) == 0:
        token, head = (row // HEADS).to(tl.int64), row % HEADS
        live = token < tokens
        angles = rope_table + tl.load(positions + token, live, 0).to(tl.int64) * HEAD_SIZE
        sources = q + token * q_stride + head * HEAD_SIZE
        _copy_heads(
            queries, None, row.to(tl.int64), sources, angles, q_norm, eps, live,
            HALF, PADDED_HALF, NORM, True,
        )  # fmt: skip
    elif tl.program_id(0) * ROWS < tokens * KV_HEADS:
        token, head = (row // KV_HEADS).to(tl.int64), row % KV_HEADS
        slot = tl.load(kv_slots + token, token < tokens, -1)
        live = slot >= 0  # padding writes nothing
        angles = rope_table + tl.load(positions + token, live, 0).to(tl.int64) * HEAD_SIZE
        block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
        index = cache_index(block, head, offset, KV_HEADS, BLOCK_SIZE)
        if tl.program_id(1) == 1:
            sources = k + token * k_stride + head * HEAD_SIZE
            _copy_heads(
                keys, key_scales, index, sources, angles, k_norm, eps, live,
                HALF, PADDED_HALF, NORM, True,
            )  # fmt: skip
        else:
            sources = v + token * v_stride + head * HEAD_SIZE
            _copy_heads(
                values, value_scales, index, sources, angles, v, eps, live,
                HALF, PADDED_HALF, False, False,
            )  # fmt: skip
