"""A back end for gpt-oss's Responses server, so that its browser and Python tools run on an adapter in a hub.

    pip install gpt-oss httpx
    API_BASE=http://127.0.0.1:8000/v1 MODEL=my-adapter PORT=8001 python examples/gpt_oss_backend.py

That server asks for one token at a time. Each answer comes from a stream that is already open.
"""

import json
import os
from collections.abc import Callable, Generator

import httpx

# The server never says that it has stopped listening, so these bound the work that nobody reads.
TOKENS_PER_REQUEST = 512
OPEN_STREAMS = 16

Tokens = Generator[int, None, None]


def setup_model(checkpoint: str) -> Callable[[list[int], float, bool], int]:
    """As in gpt-oss's own back ends, but `checkpoint` is a model's name in the hub."""
    client = httpx.Client(
        base_url=os.environ.get("API_BASE", "http://127.0.0.1:8000/v1"),
        headers={"authorization": f"Bearer {os.environ.get('API_KEY', 'none')}"},
        timeout=600,
    )
    # The server interleaves its requests, so a stream is found by the text that it continues.
    streams: dict[tuple[float, tuple[int, ...]], Tokens] = {}

    def generate(prompt: list[int], temperature: float) -> Tokens:
        body = {"model": checkpoint, "temperature": temperature, "n_predict": TOKENS_PER_REQUEST, "stop": []}
        while True:  # the hub's prefix cache makes going on cheap
            with client.stream("POST", "/completion", json=body | {"prompt": prompt, "stream": True}) as response:
                if response.is_error:
                    raise RuntimeError(f"The hub refused: {response.read().decode()}")
                for line in filter(None, response.iter_lines()):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise RuntimeError(f"The hub failed: {event['error']['message']}")
                    prompt += event["tokens"]
                    yield from event["tokens"]

    def infer_next_token(tokens: list[int], temperature: float = 0.0, new_request: bool = False) -> int:
        """`new_request` adds nothing: new text, such as a tool's result, matches no open stream."""
        stream = streams.pop((temperature, tuple(tokens)), None) or generate(list(tokens), temperature)
        token = next(stream)
        streams[temperature, (*tokens, token)] = stream
        if len(streams) > OPEN_STREAMS:
            streams.pop(next(iter(streams))).close()
        return token

    return infer_next_token


if __name__ == "__main__":
    import uvicorn
    from gpt_oss.responses_api.api_server import create_api_server
    from openai_harmony import HarmonyEncodingName, load_harmony_encoding

    encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    server = create_api_server(setup_model(os.environ.get("MODEL", "base")), encoding)
    uvicorn.run(server, port=int(os.environ.get("PORT", "8001")))
