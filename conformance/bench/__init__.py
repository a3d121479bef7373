"""Times each op of a model's step on one backend, to tell a vendor which kernel to write next.

`workloads` chooses the model and the steps, `steps` runs each step once over the stand-in ops of
`trace`, `timer` times each distinct call, and `cost` counts the least work that the call needs.
"""

from ferrule.conformance.bench.report import BenchReport, OpTiming, WorkloadTiming
from ferrule.conformance.bench.run import OpBench
from ferrule.conformance.bench.selection import OP_CHECKS
from ferrule.conformance.bench.workloads import Workload

__all__ = ["OP_CHECKS", "BenchReport", "OpBench", "OpTiming", "Workload", "WorkloadTiming"]
