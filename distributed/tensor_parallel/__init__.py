"""Tensor parallelism: one model sharded across worker processes, on one node or several.

    TensorParallelExecutor ── WorkerGroup ─┬─ worker (rank 0)
                                           └─ headless node ── worker (rank 1)

The engine's own process holds no weights and joins no collective. So it is never stuck in one, and
can always tell which rank failed and end the rest.
"""
