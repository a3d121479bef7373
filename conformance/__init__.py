"""The conformance suite, which checks whether a backend keeps the contract.

`tiers/` defines the checks, `harness/` drives the backend for them, and `reference/` computes the
expected results.
"""

from ferrule.conformance.check import Failure
from ferrule.conformance.report import REPORT_VERSION, OpResult, OpStatus, Report, Result, Status
from ferrule.conformance.suite import Suite, check_names, run_conformance

__all__ = [
    "REPORT_VERSION",
    "Failure",
    "OpResult",
    "OpStatus",
    "Report",
    "Result",
    "Status",
    "Suite",
    "check_names",
    "run_conformance",
]
