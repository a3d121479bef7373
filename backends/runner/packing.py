# BRIDGE
from ferrule.backends.runner.input_batch import InputBatch

StepRows = InputBatch
