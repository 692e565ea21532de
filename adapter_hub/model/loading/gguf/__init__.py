"""A GGUF file as a transformers model."""
