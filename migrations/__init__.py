"""Forward-only SQL, applied in order of its number."""
