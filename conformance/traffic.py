# BRIDGE
from ferrule.conformance.harness.traffic import TrafficGenerator, uniform_sampling
from ferrule.conformance.harness.traffic import greedy as greedy

Traffic = TrafficGenerator
pure_noise = uniform_sampling
