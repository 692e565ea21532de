"""Images: the tower turns each into rows, which take the place of its tokens' embeddings."""
