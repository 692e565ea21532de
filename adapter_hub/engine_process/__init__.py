"""An engine in a process of its own, so that HTTP cannot hold the GIL while a GPU waits for its next step."""
