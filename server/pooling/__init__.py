"""The embeddings, classify, score and rerank APIs."""
