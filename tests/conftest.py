"""This process never imports Unsloth, so PEFT's values here are PEFT's own."""

import atexit
import functools
import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from adapter_hub.logs import quiet_libraries

if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP teams that compete for cores spin, and run many times slower
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if not shutil.which("nvidia-smi"):  # Triton reads this as it is imported, which transformers does
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers and hubs inherit it, so a base is prepared once in a run
    os.environ["ADAPTER_HUB_CACHE_DIR"] = tempfile.mkdtemp(prefix="adapter-hub-tests-")
    atexit.register(shutil.rmtree, os.environ["ADAPTER_HUB_CACHE_DIR"], ignore_errors=True)
quiet_libraries()
pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

from tests.support import tiny  # noqa: E402
from tests.support.hubs import PROBE, running_hub  # noqa: E402


def pytest_collection_modifyitems(items):
    """The longest file goes first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_end_to_end.py")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # each hub's start collects garbage, and would walk every imported library again


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    return functools.cache(lambda name: tiny.make_base(tmp_path_factory.mktemp("base") / f"tiny-{name}", name))


@pytest.fixture(scope="session")
def base(bases):
    return bases("qwen3")


@pytest.fixture(scope="session")
def adapters(base, tmp_path_factory):
    """Three different adapters of `base`. Read-only."""
    return [tiny.make_adapter(base, tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2, 3)]


@pytest.fixture(scope="session")
def expected(base, adapters):
    """PEFT's log-probabilities of PROBE under each of `adapters`, ready to compare with."""
    return [pytest.approx(tiny.chosen_logprobs(tiny.reference(base, path), PROBE), abs=1e-3) for path in adapters]


@pytest.fixture
def folder(adapters, tmp_path):
    """A copy of the first adapter, to edit."""
    return shutil.copytree(adapters[0], tmp_path / "adapter")


@pytest.fixture
def hub(base, tmp_path):
    with running_hub(base, tmp_path / "data") as client:
        yield client


@pytest.fixture(scope="session")
def served(base, adapters, tmp_path_factory):
    """One hub for tests that change nothing: adapters `a` and `b`, and one with each real template."""
    root = tmp_path_factory.mktemp("served")
    with running_hub(base, root / "data") as client:
        client.add("a", adapters[0])
        client.add("b", adapters[1])
        names = (
            "qwen3",
            "qwen2_5",
            "qwen3_instruct_2507",
            "deepseek_r1_distill",
            "llama3_1",
            "gptoss",
            "qwen3_5_think",
        )
        for name in names:
            copy = shutil.copytree(adapters[0], root / name)
            (copy / "chat_template.jinja").write_text(tiny.template(name))
            client.add(name, copy)
        yield client
