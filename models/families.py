# BRIDGE
from ferrule.models.llama import LlamaForCausalLM

Llama = LlamaForCausalLM
