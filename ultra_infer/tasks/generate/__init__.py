"""Text generation with a language model, or with one that also sees images."""
