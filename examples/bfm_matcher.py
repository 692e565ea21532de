"""The BFM matcher's loop: draft C for some assembly, check it, and ask again, for up to four rounds.

API_BASE=http://127.0.0.1:8000/v1 MODEL=matcher python examples/bfm_matcher.py
"""

import json
import os
import urllib.request

API_BASE = os.environ.get("API_BASE", "http://127.0.0.1:8000/v1")
MODEL = os.environ.get("MODEL", "bfm-match-7b-v2")
ASSEMBLY = "blend:\njr $ra\nsubu $v0,$a0,$a1"


def matches(draft: str) -> bool:
    """The real matcher compiles the draft and compares the instructions."""
    return "a - b" in draft


urllib.request.urlopen(f"{API_BASE}/models/", timeout=10).close()
messages = [{"role": "user", "content": ASSEMBLY}]
for attempt in range(1, 5):
    body = {"model": MODEL, "messages": messages, "max_tokens": 1024, "temperature": 0.2}
    with urllib.request.urlopen(f"{API_BASE}/chat/completions", json.dumps(body).encode(), timeout=600) as response:
        draft = json.load(response)["choices"][0]["message"]["content"]
    print(f"round {attempt}: {draft}")
    if matches(draft):
        print("matched")
        break
    messages += [{"role": "assistant", "content": draft}, {"role": "user", "content": f"No match.\n{ASSEMBLY}"}]
