"""The embeddings, score and rerank APIs."""
