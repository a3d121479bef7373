# BRIDGE
from ferrule.frontend.inproc import InprocFrontend as LocalEngine

__all__ = ["LocalEngine"]
