import pytest

from adapter_hub import Hub

EXACT = {"quant": "none", "dtype": "float32", "device": "cpu", "kv_memory": "16MiB"}


@pytest.fixture(scope="session")
def local(base, adapters, tmp_path_factory):
    """A hub in this process, with the adapters `a` and `b` of `served`."""
    named = {"a": adapters[0], "b": adapters[1]}
    with Hub(base, data_dir=tmp_path_factory.mktemp("local"), adapter=named, max_batch=4, **EXACT) as hub:
        yield hub


@pytest.fixture(scope="session")
def remote(served):
    with Hub.connect(served.url) as hub:
        yield hub


@pytest.fixture(params=["local", "remote"])
def either(request):
    return request.getfixturevalue(request.param)
