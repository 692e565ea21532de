"""Pushes adapters as an RL loop does, and prints what the hub's disk and memory come to: python -m tests.pushes [N]"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support import tiny
from tests.support.hubs import PROBE, running_hub


def push(hub, folder, number):
    """New weights, both as a version of one name and under TRL's new name for each sync."""
    weights = folder / "adapter_model.safetensors"
    for name in ("policy", f"trl-policy-v{number}"):
        weights.write_bytes(weights.read_bytes()[:-4] + (2 * number + (name == "policy")).to_bytes(4, "little"))
        hub.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)}).raise_for_status()
        hub.ok("POST", "/v1/completions", model=name, prompt=PROBE * 2, max_tokens=1)
    if number:
        hub.post("/v1/unload_lora_adapter", json={"lora_name": f"trl-policy-v{number - 1}"}).raise_for_status()


def footprint(hub):
    sizes = {
        path.name: path.stat().st_size for path in hub.data_dir.glob("*") if path.is_file() and path.stat().st_size
    }
    process, blobs = psutil.Process(), list((hub.data_dir / "blobs").iterdir())
    return sizes | {
        "blobs": len(blobs),
        "resident": len(hub.stats()["resident"]),
        "series": hub.get("/metrics").text.count("\n"),
        "files": process.num_fds(),
        "memory_mib": round(process.memory_info().rss / 2**20, 1),
    }


def main(pushes):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        base = tiny.make_base(root / "base", "qwen3")
        folder = shutil.copytree(tiny.make_adapter(base, root / "first"), root / "adapter")
        with running_hub(base, root / "data", delete_on_unload=True) as hub:
            hub.add("policy", folder, keep_versions=2)
            for number in range(pushes):
                push(hub, folder, number)
                if (number + 1) % (pushes // 10) == 0:
                    print(number + 1, json.dumps(footprint(hub)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
