"""From a request to jobs, and from tokens to text. All that a route calls."""
