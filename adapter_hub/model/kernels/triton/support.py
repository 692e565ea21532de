"""Whether Triton can run here. Imports it only to find out."""

import torch

TRITON = "triton"


def why_not_triton(device: torch.device, dtype: str) -> str | None:
    try:
        import triton

        interpreted = triton.knobs.runtime.interpret
    except (ImportError, AttributeError) as error:
        return f"it needs Triton 3.4 or later, which comes with torch on Linux ({error})"
    if device.type == "cuda":
        return "TRITON_INTERPRET is set, which is for CPUs. Unset it" if interpreted else None
    if not interpreted:
        return "there is no GPU. To run its kernels slowly on a CPU, set TRITON_INTERPRET=1"
    if dtype == "bfloat16":
        return "Triton's interpreter has no bfloat16. Use --dtype float32"
    return None
