"""The operations of a step: in torch (the reference), in Triton, and in C for CPUs."""
