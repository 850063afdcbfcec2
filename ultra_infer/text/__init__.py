"""Text generation and embeddings."""
