# BRIDGE
from ferrule.models.layers.pooler import Pooler as Pooler
