"""One file for each protocol that clients speak."""
