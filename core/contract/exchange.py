# BRIDGE
from ferrule.core.contract.collective_ops import AllGather as AllGather
from ferrule.core.contract.collective_ops import AllReduce as AllReduce
