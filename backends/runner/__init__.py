"""The model runner that all devices share. It builds steps in NumPy and imports no device runtime.

`model_runner.py` has the base class, and `generation.py` and `pooling.py` its two subclasses.
`graph_manager.py` decides which graphs there are, and `launcher.py` replays them.
"""
