"""`ferrule bench`: speed as a share of what the device was measured to do in the same run."""

from ferrule.bench.offline import run_benchmarks

__all__ = ["run_benchmarks"]
