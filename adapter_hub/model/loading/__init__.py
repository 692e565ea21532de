"""From a base's name to its loaded modules."""
