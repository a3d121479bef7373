# BRIDGE
from ferrule.conformance.harness.engine import EngineHarness

EngineRig = EngineHarness
