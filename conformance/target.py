# BRIDGE
from ferrule.conformance.backend_under_test import BackendUnderTest

Target = BackendUnderTest
