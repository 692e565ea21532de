"""Data sets, metrics and durable evaluation runs."""
