"""The packed decoder as one C call, for x86 CPUs with AVX2 or AVX-512."""
