"""A LoRA hot-swap server.

The public interface is the `adapter-hub` command and the HTTP routes. In Python, only `__version__` is public.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
