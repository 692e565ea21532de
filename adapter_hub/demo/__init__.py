"""`adapter-hub demo`: two adapters trained on generated data, then served."""
