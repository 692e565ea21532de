"""How busy the hub's own Python can keep a fast device: python -m tests.host_ceiling --step-ms 5 --json

A hub in another process serves real HTTP streams from a tiny base. Everything on its host is real: scheduling, packing
a step for the CUDA graphs, collecting it, detokenizing and sending. Only the device is replaced, by a wait. A share is
the steps' time over the wall time from the first connection to the last byte, so prefill and set-up count against it.
Speculation is off, since the stand-in always samples the same token.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
os.environ["OMP_NUM_THREADS"] = "1"  # a copy to the stand-in device would otherwise leave a second thread spinning

CLIENTS = (1, 16, 64, 256)
TOKENS = 500
_TOKEN = 300  # what every row samples: a piece of a word


def serve(step_ms, arguments):
    from adapter_hub.cli import main
    from adapter_hub.engine_process import client

    client.COMMAND = [sys.executable, "-m", "tests.host_ceiling", "--step-ms", str(step_ms), "--engine"]
    sys.argv[1:] = arguments
    main()


def run_engine(step_seconds):
    from adapter_hub.engine_process import server
    from tests.support.waiting_device import waiting_device

    with waiting_device(step_seconds, token=_TOKEN):
        server.main()


async def stream(port, question, options):
    """Reads bytes without parsing them, since the clients share the hub's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    turn = {"role": "user", "content": question}
    body = json.dumps({"model": "base", "messages": [turn], "max_tokens": TOKENS, "stream": True} | options).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(body)}"
    writer.write(head.encode() + b"\r\n\r\n" + body)
    tail = b""
    while received := await reader.read(1 << 20):
        tail = tail[-2000:] + received
    writer.close()
    assert b'"finish_reason":"length"' in tail and b"[DONE]" in tail, tail


def measure(hub, clients, step_seconds, options):
    async def everyone():
        questions = [f"{time.time()}, question {number}" for number in range(clients)]
        await asyncio.gather(*(stream(hub.base_url.port, question, options) for question in questions))

    before, began = hub.stats(), time.perf_counter()
    asyncio.run(everyone())
    seconds, after = time.perf_counter() - began, hub.stats()
    assert after["generated_tokens"] - before["generated_tokens"] == clients * TOKENS
    return (after["steps"] - before["steps"]) * step_seconds / seconds, clients * TOKENS / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--temperature", type=float, default=1)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--serve", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    step_seconds, options = arguments.step_ms / 1000, {"temperature": arguments.temperature}
    if arguments.serve:
        return serve(arguments.step_ms, arguments.serve)
    if arguments.engine:
        return run_engine(step_seconds)

    from tests.support import tiny
    from tests.support.hubs import EXACT, hub_process

    report = {"device_busy": {}, "tokens_per_second": {}}
    command = [sys.executable, "-m", "tests.host_ceiling", "--step-ms", str(arguments.step_ms), "--serve"]
    with tempfile.TemporaryDirectory() as scratch:
        base = tiny.make_base(Path(scratch, "base"), "qwen2")
        flags = ["--base", base, "--data-dir", Path(scratch, "data"), *EXACT]
        flags += ["--gpu-kernel", "triton", "--engine-process"]  # as a GPU has by default
        flags += ["--max-batch", max(CLIENTS), "--step-tokens", 2048, "--kv-memory", "256MiB", "--no-speculation"]
        with hub_process(Path(scratch, "log"), "serve", *flags, command=command) as hub:
            measure(hub, 4, step_seconds, options)  # warms up
            for clients in CLIENTS:
                rounds = [measure(hub, clients, step_seconds, options) for _ in range(arguments.rounds)]
                report["device_busy"][str(clients)] = round(statistics.median(busy for busy, _ in rounds), 3)
                report["tokens_per_second"][str(clients)] = round(statistics.median(speed for _, speed in rounds))
    if arguments.json:
        return print(json.dumps(report))
    for clients, busy in report["device_busy"].items():
        print(f"{clients:>3} clients: device busy {busy:.1%}, {report['tokens_per_second'][clients]} tokens/s")


if __name__ == "__main__":
    main()
