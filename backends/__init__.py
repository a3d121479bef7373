"""The shared runner, the built-in backends, and the two SDK modules that a backend imports."""
