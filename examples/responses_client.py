"""A client of gpt-oss's Responses server: a function call, its result, and a streamed answer. Needs `openai`.

API_BASE=http://127.0.0.1:8000/v1 python examples/responses_client.py
"""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("API_BASE", "http://127.0.0.1:8000/v1"), api_key=os.environ.get("API_KEY", "none")
)
weather = {
    "type": "function",
    "name": "get_weather",
    "description": "The weather at a cricket ground.",
    "parameters": {
        "type": "object",
        "properties": {"ground": {"enum": ["Lord's", "Eden Gardens"]}},
        "required": ["ground"],
        "additionalProperties": False,
    },
}
shared = {"model": os.environ.get("MODEL", "base"), "tools": [weather], "temperature": 0, "max_output_tokens": 64}

first = client.responses.create(
    input="Is it raining at Lord's?", tool_choice="required", parallel_tool_calls=False, **shared
)
call = first.output[-1]
print(f"{call.name}({call.arguments})")

result = {"type": "function_call_output", "call_id": call.call_id, "output": "Light rain."}
for event in client.responses.create(
    input=[result], previous_response_id=first.id, tool_choice="none", stream=True, **shared
):
    if event.type == "response.output_text.delta":
        print(event.delta, end="", flush=True)
print()
