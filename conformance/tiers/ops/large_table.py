"""Checks a backend's own embedding and LM head on a table as large as the largest models have."""

from contextlib import suppress
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotApplicable, NotRun, Refused, case
from ferrule.conformance.compare import op_tolerance, require_close
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.memory_budget import mib
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.tiers.ops.linear import telling_ids
from ferrule.conformance.tiers.ops.sizes import HIDDEN_SIZE
from ferrule.core.contract.device import numpy_type
from ferrule.core.contract.fused import PORTABLE_PRIORITY
from ferrule.core.contract.ops import Embedding, EmbeddingSpec, Linear, LinearSpec

checks = Checks("ops")

_WRAPS = "a size or an offset in bytes is computed in 32 bits"
_COPIES = 4
"""The copies of the table that there must be room for, since `pack` may convert and pad it."""


def _try_table(harness: OpHarness) -> str:
    """Tries the two ops where they are the backend's own. Raises `Refused` if neither is."""
    dtype = numpy_type(harness.precision.weights)
    vocab_size = 2**31 // (HIDDEN_SIZE * dtype.itemsize) + 128
    head: Linear[Any] = harness.op(Linear, LinearSpec(HIDDEN_SIZE, (vocab_size,), logits=True))
    embedding: Embedding[Any] = harness.op(Embedding, EmbeddingSpec(vocab_size, HIDDEN_SIZE))
    if max(head.priority, embedding.priority) <= PORTABLE_PRIORITY:
        raise Refused
    if harness.device.memory().free < _COPIES * 2**31:
        raise NotRun(f"it needs {mib(_COPIES * 2**31)} of free memory")
    ids = np.unique(telling_ids(harness, 67, vocab_size))
    table = np.zeros((vocab_size, HIDDEN_SIZE), dtype)  # rows of zeros take no host memory
    table[ids] = rows = harness.random(len(ids), HIDDEN_SIZE, std=HIDDEN_SIZE**-0.5)
    tolerance, params = op_tolerance(harness.precision, Linear.kind), None
    # The ops are called directly, because `harness.call` would download the params twice.
    if head.priority > PORTABLE_PRIORITY:
        head_params = head.pack([table])
        for count in (1, min(17, harness.backend.step_limits().max_sequences)):
            x = harness.values(count, HIDDEN_SIZE)
            (logits,) = harness.get(head(head_params, harness.put(x)))
            with case(f"{count} x {HIDDEN_SIZE} into [{vocab_size}], at outputs up to the last"):
                expected = reference.linear(x, rows)
                require_close("logits", logits[:, ids], expected, tolerance, _WRAPS)
        params = embedding.share(head, head_params)
        del head_params
    if embedding.priority > PORTABLE_PRIORITY:
        params = embedding.pack(table) if params is None else params
        last = slice(-harness.backend.step_limits().max_tokens, None)
        with case(f"rows up to the last of a table of {vocab_size} x {HIDDEN_SIZE}"):
            actual = harness.get(embedding(params, harness.put(ids[last])))
            require_close("embeddings", actual, reference.to_f64(rows[last]), tolerance, _WRAPS)
    return f"{mib(table.nbytes)} in {dtype}"


@checks.add(
    "large-vocabulary",
    rule="an embedding and an LM head reach the last rows of a table of more than 2**31 bytes",
    cause=_WRAPS,
)
def large_vocabulary(target: BackendUnderTest) -> str:
    target.profile.require_full()
    for dtype in target.dtypes:
        with suppress(Refused), target.op_harness(target.config(dtype=dtype)) as harness:
            return _try_table(harness)
    raise NotApplicable("no op of the backend's own takes such a table")
