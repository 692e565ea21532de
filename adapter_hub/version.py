"""The release's number, apart from the package's `__init__`, which names the Python API above every other layer."""

__version__ = "0.3.0"
