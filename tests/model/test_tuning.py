"""Tiles are chosen by timing, once for a card. The clock is made up: it charges each launch by its tile."""

import logging
from unittest import mock

import bitsandbytes as bnb
import pytest
import torch
import triton

from adapter_hub.cache import Cache
from adapter_hub.model import startup
from adapter_hub.model.kernels.triton.launch import Launcher, tiling_for
from adapter_hub.model.kernels.triton.matmul import ROW_BUCKETS, triton_matmul
from adapter_hub.model.quant.bnb import BnbWeight
from adapter_hub.model.runners import tuning
from adapter_hub.model.runners.self_check import SelfCheck, Verdict
from tests.support.engines import real_engine
from tests.support.interpreter import INTERPRETED, with_graphs

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="it stands in for a GPU")
CPU = torch.device("cpu")


class Card:
    """Multiplies in torch. Tiles of 64 outputs are its fastest, and above 256 rows the fallback is."""

    def __init__(self, monkeypatch, folder):
        self.cache, self.timings, self.launched, self.fault = Cache(folder, 1 << 30), 0, [], lambda **_: None
        monkeypatch.setattr(tuning, "seconds", self.seconds)
        monkeypatch.setattr(Launcher, "__call__", self.launch)

    def launch(self, kernel, grid, **arguments):
        self.launched.append(arguments)
        arguments["y"].copy_(arguments["x"].float() @ self.values.T)
        self.fault(**arguments)

    def seconds(self, work, device):
        self.timings += 1
        self.launched.clear()
        work()
        return sum(100 if one["rows"] > 256 else 1 + (one["N"] != 64) for one in self.launched) or 50

    def start(self, outputs=32, dtype=torch.float16):
        """A hub's two matmuls of one shape, tuned, and what it says of them."""
        weight = BnbWeight(*bnb.functional.quantize_4bit(torch.randn(outputs, 512), blocksize=64, quant_type="nf4"))
        self.values, self.timings = weight.dequantize(), 0
        launcher = Launcher(CPU, tiling_for(90, 132, dtype))
        matmuls = [triton_matmul(launcher, [weight], dtype, lambda x: x.float() @ self.values.T) for _ in range(2)]
        tuner = tuning.MatmulTuner(tuning.Choices(self.cache, CPU, dtype), torch.empty(0, dtype=dtype), 0)
        return matmuls, tuner.tune(matmuls)


@pytest.fixture
def card(monkeypatch, tmp_path):
    return Card(monkeypatch, tmp_path)


def test_the_fastest_tile_serves_and_a_later_start_times_nothing(card):
    first, said = card.start()
    assert card.timings > 2 * len(ROW_BUCKETS) and said == ["bitsandbytes for 1 of 9 sizes of matmul"]
    later, said_later = card.start()
    assert card.timings == 0 and said_later == said and later[1].tiles == first[0].tiles
    card.launched.clear()
    for rows in (3, 17, 3000):
        later[1](torch.zeros(rows, 512, dtype=torch.float16))
    assert [(one["M"], one["N"]) for one in card.launched] == [(16, 64), (32, 64)]
    assert [entry.source for entry in card.cache.entries()] == ["Triton's interpreter"]


@pytest.mark.parametrize("change", ["card", "Triton", "source", "dtype", "shape", "damage", "no cache"])
def test_whatever_could_change_the_times_has_them_taken_again(card, monkeypatch, change):
    card.start()
    patches = {
        "card": (tuning, "_card_name", lambda _: "another"),
        "Triton": (triton, "__version__", "99"),
        "source": (tuning, "software", lambda: "edited"),
        "no cache": (card, "cache", None),
    }
    if change in patches:
        monkeypatch.setattr(*patches[change])
    if change == "damage":
        (path,) = card.cache.folder.glob("*.entry")
        path.write_bytes(path.read_bytes().replace(b"outputs=64", b"outputs=65"))
    card.start(**{"dtype": {"dtype": torch.bfloat16}, "shape": {"outputs": 48}}.get(change, {}))
    assert card.timings > 0
    if change in ("dtype", "shape"):
        card.start()
        assert card.timings == 0, "the earlier choices are kept beside the new"


@pytest.mark.parametrize("fault", ["raised", "from torch's"])
def test_a_tile_that_fails_or_is_wrong_is_passed_over_loudly(card, caplog, fault):
    def spoil(y, N, **_):
        if N == 64 and fault == "raised":
            raise RuntimeError("out of resource: shared memory")
        if N == 64:
            y[:, 0] += 23  # a usual output; zeroing one that happens to be small would be no fault

    card.fault = spoil
    with caplog.at_level(logging.WARNING):
        (matmul, _), _ = card.start()
    assert matmul.tiles[0].outputs == 128
    assert "Not using MatmulTile(rows=16, outputs=64" in caplog.text and fault in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["packed", "generic"])
def test_a_hub_keeps_all_its_timed_choices_in_its_cache_folder(base, tmp_path, monkeypatch, runner):
    seconds = mock.Mock(return_value=1.0)
    monkeypatch.setattr(tuning, "seconds", seconds)
    monkeypatch.setattr(tuning, "_why_not_tile", lambda *_: None)
    monkeypatch.setattr(Launcher, "__call__", lambda *_, **__: None)
    monkeypatch.setattr(SelfCheck, "verdict", lambda *_: Verdict(None))
    monkeypatch.setattr(startup, "_choose_kernel", lambda *_: "triton")
    timings = []
    for _ in range(2):
        seconds.reset_mock()
        with with_graphs(), real_engine(base, quant="nf4", runner=runner, max_seq=100, cache_dir=tmp_path) as engine:
            assert engine.info.runner.startswith(f"{runner} (Triton")
        timings.append(seconds.call_count)
    assert timings[0] > 0 and timings[1] == 0
