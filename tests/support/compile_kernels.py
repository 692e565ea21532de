"""Compiles what a 7B model's steps launch, for cards that are not here, and prints what each needs.

python -m tests.support.compile_kernels [CAPABILITY...]
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.core.steps import Chunk
from adapter_hub.model.batch import Batch
from adapter_hub.model.kernels.interface import AttentionOptions
from adapter_hub.model.runners.probes import decode_step, probe_chunk
from tests.support.launches import CARDS, meta, tracing, weightless_runner


def launches(capability):
    dtype = torch.float16 if capability < 80 else torch.bfloat16
    runner, tokens = weightless_runner(capability, dtype, layers=1), [1] * 1000
    decoder = runner.decoder
    with tracing() as trace:
        for rows in (32, 64):
            runner.step(decode_step(["a"], rows, tokens, 100))
        runner.step([Chunk(0, Job([1], 1, sampling=Sampling(1.0, top_p=0.9)), [1], 0, 1, [0])])
        runner.step([probe_chunk(0, "a", tokens, 0, 1000, 100)])
        # The options that Qwen2.5 does without.
        plan = decoder.plan(Batch(decode_step(["a"], 1, tokens, 100)), decoder._upload)
        q, norm, kv = meta(1, 28, 128, dtype=dtype), meta(128, dtype=dtype), decoder.base.kv[0]
        plan.kernels.attention(q, kv, plan.attention, AttentionOptions(0.1, 128, 50.0, meta(28, dtype=dtype)))
        qkv = plan.kernels.layers.project(q.flatten(1), decoder._projections[0][0], plan.layers)
        plan.kernels.layers.rotate_and_store(qkv, norm, norm, kv, plan.layers)
    return trace.launches


def compile_for(capability):
    """Specialized as a launch would be: by alignment, and by the integers' divisibility."""
    target = GPUTarget("cuda", capability, 32)
    backend, seen = make_backend(target), set()
    for launch in launches(capability):
        kernel = launch.kernel
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(**launch.arguments)
        tile = [launch.arguments[name] for name in "MNK" if name in launch.arguments]
        absent = [name for name, value in launch.arguments.items() if value is None]
        if (key := str((kernel.__name__, tile, absent))) in seen:
            continue
        seen.add(key)
        options, signature, constants, hints = kernel._pack_args(
            backend, launch.arguments, bound, specialization, options
        )
        compiled = triton.compile(ASTSource(kernel, signature, constants, hints), target, vars(options))
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        yield {
            "capability": capability,
            "kernel": kernel.__name__,
            "tile": tile,
            "shared": compiled.metadata.shared,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
            "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        }


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:] or CARDS):
        for row in compile_for(capability):
            print(json.dumps(row), flush=True)
