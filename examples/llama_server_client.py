"""A llama-server client: chat with timings, then the raw distribution of a next token.

API_BASE=http://127.0.0.1:8000 python examples/llama_server_client.py
"""

import json
import math
import os
import urllib.request

ROOT = os.environ.get("API_BASE", "http://127.0.0.1:8000").removesuffix("/v1")


def post(path: str, **body: object) -> dict:
    named = {"model": os.environ.get("MODEL")} | body
    with urllib.request.urlopen(ROOT + path, json.dumps(named).encode(), timeout=600) as response:
        return json.load(response)


reply = post("/v1/chat/completions", messages=[{"role": "user", "content": "Name a colour."}], top_p=0.9, max_tokens=24)
print(reply["choices"][0]["message"]["content"])
print(f"{reply['timings']['predicted_per_second']:.0f} tokens a second")

ids = post("/tokenize", content="The capital of France is")["tokens"]
result = post("/completion", prompt=ids, n_predict=1, temperature=-1, n_probs=3, cache_prompt=False)
for entry in result["completion_probabilities"][0]["top_logprobs"]:
    print(f"{entry['token']!r}: {math.exp(entry['logprob']):.2f}")
