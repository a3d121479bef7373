"""Reference ops and models in float64 NumPy, which share no code with models or backends."""
