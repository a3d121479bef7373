"""The benchmarks that `ferrule bench` runs."""
