"""CricketCaptain's client: asks the model `local` for the next action, as JSON.

API_BASE=http://127.0.0.1:8000/v1 MODEL=cricket python examples/cricket_captain.py
"""

import json
import os
import urllib.request

ACTION = {
    "type": "object",
    "properties": {
        "pitch": {"enum": ["green", "dusty", "flat", "damp"]},
        "bowler": {"enum": ["seam", "spin", "pace", "swing"]},
        "field": {"enum": ["slips", "close", "deep", "ring"]},
    },
    "required": ["pitch", "bowler", "field"],
    "additionalProperties": False,
}

body = {
    "model": os.environ.get("MODEL", "local"),
    "messages": [{"role": "user", "content": "Over 12, 80 for 3, dusty pitch. Your call?"}],
    "max_tokens": 300,
    "temperature": 0.2,
    # The one addition to the original request. With it, an action cannot fail to parse.
    "response_format": {"type": "json_schema", "json_schema": {"name": "action", "schema": ACTION}},
}
request = urllib.request.Request(
    os.environ.get("API_BASE", "http://127.0.0.1:8000/v1") + "/chat/completions",
    json.dumps(body).encode(),
    {"Authorization": f"Bearer {os.environ.get('API_KEY', 'none')}"},
)
with urllib.request.urlopen(request, timeout=600) as response:
    action = json.loads(json.load(response)["choices"][0]["message"]["content"])
print(f"Bowl {action['bowler']} with a {action['field']} field.")
