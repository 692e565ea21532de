"""The catalog's, the evaluations' and the status routes."""
