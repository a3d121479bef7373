"""`ferrule bench serve`, which measures the throughput and latency of any OpenAI endpoint."""
