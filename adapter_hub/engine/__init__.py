"""The device thread and its bookkeeping. No tensors, text or SQL."""
