from adapter_hub.model.kernels.native.kernel import load_kernel


def kernel_for(name):
    import pytest

    return load_kernel(name) if name == "avx2" else pytest.skip("no such CPU")
