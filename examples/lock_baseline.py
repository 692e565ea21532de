"""What the hub replaces, as a peer for `adapter-hub bench`: PEFT's set_adapter and generate, under a lock.

    python examples/lock_baseline.py BASE ADAPTERS_FOLDER --port 8001

It does only what the benchmark asks: streamed chat, and exactly max_tokens tokens.
"""

import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from bitsandbytes.functional import has_avx512bf16
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TextStreamer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("base")
parser.add_argument("adapters", type=Path, help="written by: adapter-hub bench --prepare --adapters FOLDER")
parser.add_argument("--port", type=int, default=8001)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16 if device == "cuda" or has_avx512bf16() else torch.float32  # whichever is faster here
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(arguments.base)
base = AutoModelForCausalLM.from_pretrained(arguments.base, dtype=dtype, device_map=device, quantization_config=nf4)
first, *others = sorted(path.parent for path in arguments.adapters.glob("*/adapter_config.json"))
model = PeftModel.from_pretrained(base, first, first.name)
for folder in others:
    model.load_adapter(folder, folder.name)
model.eval()
lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def send_event(self, **event: object) -> None:
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        streamer = TextStreamer(tokenizer, skip_prompt=True)
        streamer.on_finalized_text = lambda text, **_: self.send_event(choices=[{"delta": {"content": text}}])
        limits = {"max_new_tokens": body["max_tokens"], "min_new_tokens": body["max_tokens"]}
        sampling = {"do_sample": True, "temperature": body["temperature"]} if body["temperature"] else {}
        with lock:
            inputs = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_tensors="pt")
            model.set_adapter(body["model"])
            output = model.generate(**inputs.to(device), **limits, **sampling, streamer=streamer)
        self.send_event(choices=[], usage={"completion_tokens": output.shape[1] - inputs["input_ids"].shape[1]})

    def log_message(self, *_: object) -> None:
        pass


ThreadingHTTPServer.request_queue_size = 128
with ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler) as server:
    print(f"URL http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
