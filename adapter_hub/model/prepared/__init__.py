"""A base that is packed for the CPU kernel at its first start, and mapped from the cache at later ones."""
