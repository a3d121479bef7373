# BRIDGE
from ferrule.models.transformer import CausalLM

Decoder = CausalLM
