"""The routes for embeddings, scores and rankings."""
