# BRIDGE
from ferrule.backends.runner.model_runner import ModelRunner

Runner = ModelRunner
