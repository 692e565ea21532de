"""The kernels in Triton. Import them only after `support.why_not_triton` has found no reason.

Their names and layouts are those of `reference`. Sums are in float32 and in a fixed order, and no
program ever waits for another.
"""
