"""The Python API. It speaks to the routes, over a socket or inside this process, so the two forms cannot differ."""
