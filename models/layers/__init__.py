"""The layers that model families are composed of. `base.py` explains how a layer works."""
