# BRIDGE
from ferrule.models.loader import open_weights as open_weights
from ferrule.models.loader.safetensors import SafetensorsWeights as SafetensorsWeights
