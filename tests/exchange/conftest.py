import copy
from types import SimpleNamespace

import pytest

from tests.support import gguf_files, tiny
from tests.support.hubs import PROBE, running_hub


def close_to(model, adapter=None, within=1e-3):
    return pytest.approx(tiny.chosen_logprobs(tiny.with_adapter(copy.deepcopy(model), adapter), PROBE), abs=within)


@pytest.fixture(scope="package")
def llama(bases, tmp_path_factory):
    """A hub on a Q4_0 file of the one family whose rows are reordered. `model` has the file's values."""
    root, base = tmp_path_factory.mktemp("llama"), bases("llama")
    path = root / "tiny-Q4_0.gguf"
    model, adapter = gguf_files.write_base(base, path), tiny.make_adapter(base, root / "adapter")
    with running_hub(str(path), root / "data") as hub:
        hub.add("a", adapter)
        yield SimpleNamespace(hub=hub, base=base, path=path, model=model, adapter=adapter)
