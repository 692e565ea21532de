import json
import os
import shutil

import pytest

from tests.folders.edits import WEIGHTS
from tests.support import tiny
from tests.support.hubs import running_hub


@pytest.fixture(scope="package")
def hub(base, tmp_path_factory):
    with running_hub(base, tmp_path_factory.mktemp("data"), max_upload=8 << 20) as client:
        yield client


@pytest.fixture
def name(request):
    return f"n{abs(hash(request.node.nodeid))}"


@pytest.fixture
def run(adapters, tmp_path):
    """Steps 9, 20 (renamed, and the best) and 100, and a newer checkpoint that is half written."""
    root = tmp_path / "run"
    for source, label, step in zip(adapters, ("checkpoint-9", "keeper", "checkpoint-100"), (9, 20, 100), strict=True):
        shutil.copytree(source, root / label)
        state = {"global_step": step, "best_model_checkpoint": "C:\\runs\\checkpoint-20" if step > 9 else None}
        (root / label / "trainer_state.json").write_text(json.dumps(state))
        (root / label / "optimizer.pt").write_bytes(b"0" * 1000)
    os.truncate(shutil.copytree(adapters[0], root / "checkpoint-150") / WEIGHTS, 500)
    (root / "chat_template.jinja").write_text("RUN " + tiny.CHATML)
    return root
