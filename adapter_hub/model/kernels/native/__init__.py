"""The packed decoder as one C call, for CPUs with AVX2, AVX-512 or NEON."""
