# BRIDGE
from ferrule.conformance.collective_cases import CollectiveCase, collective_cases

Probe = CollectiveCase
probes = collective_cases
