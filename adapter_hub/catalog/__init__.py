"""The only SQL, and the file store. Imports no torch."""
