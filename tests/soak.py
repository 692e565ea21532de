"""A bounded soak on loopback: 64 clients and 50 adapters through 4 slots, while the catalog keeps changing.

python -m tests.soak 600
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
import torch

from tests.support import tiny
from tests.support.hubs import EXACT, HELLO, TLS, hub_process, wait_for

CLIENTS, ADAPTERS, SLOTS = 64, 50, 4
MAX_REQUESTS = 500_000
PROMPTS = [random.Random(seed).choices(range(20, 400), k=length) for seed, length in enumerate((9, 40, 70))]


class Soak:
    def __init__(self, hub, base, folders):
        self.hub, self.folders, self.counts = hub, folders, Counter()
        models = (tiny.reference(base, folder) for folder in folders)
        self.references = [[tiny.logprobs(model, prompt)[-1] for prompt in PROMPTS] for model in models]
        self.content_of = {hub.add(f"n{i}", folder)["digest"]: i for i, folder in enumerate(folders)}

    def count(self, kind, response):
        self.counts[kind] += 1
        self.counts["5xx"] += response.status_code >= 500
        self.counts["unexpected"] += response.status_code not in (200, 201, 204, 404, 409)
        return response.status_code == 200

    async def client(self, http, rng):
        model, which = f"n{rng.randrange(ADAPTERS)}", rng.randrange(len(PROMPTS))
        if rng.random() < 0.15:
            body = {"model": model, "messages": HELLO, "stream": True, "ignore_eos": True, "n": 2, "max_tokens": 200}
            async with http.stream("POST", "/v1/chat/completions", json=body) as response:
                if self.count("disconnects", response) and rng.random() < 0.5:
                    await anext(response.aiter_raw())
            return
        body = {"model": model, "prompt": PROMPTS[which], "n_predict": rng.randint(1, 12), "n_probs": 4}
        if self.count("completions", response := await http.post("/completion", json=body)):
            reply = response.json()
            wanted = self.references[self.content_of[reply["adapter"]["digest"]]][which]
            top = reply["completion_probabilities"][0]["top_logprobs"]
            self.counts["checked"] += 1
            self.counts["wrong"] += reply["model"] != model or any(
                abs(t["logprob"] - wanted[t["id"]]) > 1e-3 for t in top
            )

    async def operator(self, http, rng):
        name, action = f"n{rng.randrange(ADAPTERS)}", rng.choice(["register", "promote", "rollback", "delete"])
        if action == "delete":
            self.count("deletions", await http.delete(f"/admin/adapters/{name}"))
        if action in ("register", "delete"):
            body = {"name": name, "path": str(rng.choice(self.folders))}
            self.count("registrations", await http.post("/admin/adapters", json=body))
        else:
            self.count("promotions", await http.post(f"/admin/adapters/{name}/{action}"))

    async def run(self, seconds, seed):
        deadline = time.monotonic() + seconds

        async def repeat(act, rng):
            async with httpx.AsyncClient(base_url=self.hub.url, timeout=120, trust_env=False, verify=TLS) as http:
                while time.monotonic() < deadline and self.counts.total() < MAX_REQUESTS:
                    await act(http, rng)

        actors = [self.client] * CLIENTS + [self.operator] * 2
        await asyncio.gather(*(repeat(act, random.Random(f"{seed}/{index}")) for index, act in enumerate(actors)))

    def at_rest(self):
        wait_for(lambda: (stats := self.hub.stats())["running"] == stats["waiting"] == stats["kv_used_bytes"] == 0)
        time.sleep(0.5)  # closed connections
        process = psutil.Process(self.hub.process.pid)
        return {"memory_mib": round(process.memory_info().rss / 2**20), "open_files": process.num_fds()}


def soak(root, seconds, phases=4):
    base = tiny.make_base(root / "base", "qwen3")
    folders = [tiny.make_adapter(base, root / f"adapter-{seed}", seed, r=2 + seed % 7) for seed in range(ADAPTERS)]
    flags = ["--base", base, "--data-dir", root / "data", "--max-adapters", SLOTS, "--kv-memory", "2MiB", *EXACT]
    with hub_process(root / "log", "serve", *flags) as hub, torch.no_grad():
        run, rests = Soak(hub, base, folders), []
        for phase in range(phases):
            asyncio.run(run.run(seconds / phases, phase))
            rests.append(run.at_rest())
        result = {"counts": dict(run.counts), "at_rest": rests, "adapter_loads": hub.stats()["adapter_loads"]}
        return result | {
            "intact": hub.ok("GET", "/admin/integrity")["ok"],
            "tracebacks": hub.log.read_text().count("Traceback"),
        }


def problems(result):
    counts, (first, *_, last) = result["counts"], result["at_rest"]
    found = {kind: counts.get(kind) for kind in ("5xx", "unexpected", "wrong")} | {
        "damaged": not result["intact"],
        "tracebacks": result["tracebacks"],
        "memory grew": last["memory_mib"] > first["memory_mib"] + 30,
        "files grew": last["open_files"] > first["open_files"] + 8,  # a few come and go; a leak is hundreds
    }
    return [kind for kind, value in found.items() if value]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        outcome = soak(Path(scratch), min(float(sys.argv[1]), 3600))
    print(json.dumps(outcome | {"problems": problems(outcome)}, indent=2))
    sys.exit(bool(problems(outcome)))
