"""The kernels in plain torch: the reference, and what serves where nothing faster can."""
