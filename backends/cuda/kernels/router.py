"""The kernel that turns a router's logits into each row's experts and their weights."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.rowwise import activate

# The lowest merits. Both are above the -inf of an expert that is taken, so none is taken twice.
NOT_FINITE = tl.constexpr(-3e38)
GROUP_NOT_CHOSEN = tl.constexpr(-3.4e38)


@triton.jit
def _within_top_groups(
    merits: tl.tensor, PADDED_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Lowers the merits outside the groups whose two best experts sum highest."""
    SIZE: tl.constexpr = merits.shape[1] // PADDED_GROUPS
    groups = merits.reshape(merits.shape[0], PADDED_GROUPS, SIZE)
    is_best = tl.arange(0, SIZE)[None, None, :] == tl.argmax(groups, 2)[:, :, None]
    totals = tl.max(groups, 2) + tl.max(tl.where(is_best, float("-inf"), groups), 2)
    own, other, group = totals[:, :, None], totals[:, None, :], tl.arange(0, PADDED_GROUPS)
    is_ahead = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    is_chosen = tl.sum(is_ahead.to(tl.int32), 2)[:, :, None] < TOP_GROUPS
    return tl.where(is_chosen, groups, tl.minimum(groups, GROUP_NOT_CHOSEN)).reshape(merits.shape)


@triton.jit(do_not_specialize=["rows"])
def route(
    expert_ids: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes each row's top-k experts and their weights. `choice_bias` and `scales` may be None.

    Each group of experts is padded to PADDED_SIZE columns. A merit is what an expert is chosen by.
    """
    pdl_wait(USE_PDL)
    SIZE: tl.constexpr = EXPERTS // GROUPS
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, PADDED_GROUPS * PADDED_SIZE)[None, :]
    expert = column // PADDED_SIZE * SIZE + column % PADDED_SIZE
    valid = (column % PADDED_SIZE < SIZE) & (expert < EXPERTS)
    merits = tl.load(logits + row * stride + expert, (row < rows) & valid, 0.0).to(tl.float32)
    if SCORING == "softmax":
        merits = tl.where(valid, merits, float("-inf"))
        scores = tl.exp(merits - tl.max(merits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = activate(merits, "sigmoid")
    if choice_bias is not None:
        merits = scores + tl.load(choice_bias + expert, valid, 0.0)
    elif GROUPS > 1:
        merits = scores
    merits = tl.where(valid, tl.where(merits > NOT_FINITE, merits, NOT_FINITE), float("-inf"))
    if TOP_GROUPS < GROUPS:
        merits = _within_top_groups(merits, PADDED_GROUPS, TOP_GROUPS)

    order = tl.full(merits.shape, TOP_K, tl.int32)
    for nth in range(TOP_K):
        is_best = column == tl.argmax(merits, 1)[:, None]
        order = tl.where(is_best, nth, order)
        merits = tl.where(is_best, float("-inf"), merits)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(order < TOP_K, scores, 0.0), 1)[:, None] + eps
    if scales is not None:
        scores *= tl.load(scales + expert, valid, 0.0)
    choice, chosen = row * TOP_K + order, (row < rows) & (order < TOP_K)
    tl.store(expert_ids + choice, expert, chosen)
    tl.store(topk_weights + choice, scores, chosen)
