"""Serves one adapter through Unsloth's GPU loader, on a CPU that claims just enough to be a GPU."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from adapter_hub.model.loading.loader import import_unsloth

os.environ["UNSLOTH_ALLOW_CPU"] = "1"
if not torch.cuda.is_available():
    card = SimpleNamespace(name="pretend", total_memory=24 << 30, major=8, minor=0, multi_processor_count=1)
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: (8, 0)
unsloth = import_unsloth()
for name, module in list(sys.modules.items()):
    if name.startswith("unsloth") and "ALLOW_BITSANDBYTES" in vars(module):
        module.ALLOW_BITSANDBYTES = True

from adapter_hub.core.jobs import Job  # noqa: E402
from tests.support.engines import FolderAdapter, real_engine, run_all  # noqa: E402
from tests.support.hubs import PROBE  # noqa: E402

with real_engine(sys.argv[1], loader="unsloth", quant="nf4", cpu_kernel="torch") as engine:
    (result,) = run_all(engine, [Job(PROBE, 0, FolderAdapter(Path(sys.argv[2])), score_from=1)])
print(json.dumps({"loader": unsloth.FastModel.__module__, "runner": engine.info.runner, "logprobs": result.logprobs}))
