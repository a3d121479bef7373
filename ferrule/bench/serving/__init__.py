"""`ferrule bench serve`: throughput and latency of any OpenAI endpoint, as its clients see them."""
