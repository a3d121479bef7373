"""A plugin whose one op serves only under tensor parallelism. Workers import it by name."""

from ferrule.backends.sdk import hookimpl
from tests.conformance.vendor_ops import RMSNorm


class NormForRanks(RMSNorm):
    name = "ranks"

    @classmethod
    def why_unsupported(cls, spec, ops):
        return None if ops.collectives else "there is one rank"


@hookimpl
def ferrule_register_ops():
    return [NormForRanks]
