"""From settings to a device, a precision and a loaded runner."""

import logging

import torch

from adapter_hub.core.steps import Runner
from adapter_hub.errors import HubError, StartupError
from adapter_hub.model.kernels.native.kernel import KernelUnavailable, instruction_set, load_kernel
from adapter_hub.model.loading.base_name import choose_loader
from adapter_hub.model.loading.loader import LoadPlan, import_unsloth
from adapter_hub.settings import Settings

log = logging.getLogger(__name__)


def _choose_device(wanted: str) -> torch.device:
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    if wanted == "cpu":
        return torch.device("cpu")
    present = ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if not torch.cuda.is_available() or wanted not in present:
        raise StartupError(f"There is no device {wanted} here. --device takes auto, cpu, or cuda:N with a GPU.")
    device = torch.device("cuda", torch.device(wanted).index or 0)
    torch.cuda.set_device(device)
    return device


def _choose_kernel(settings: Settings, device: torch.device) -> str | None:
    if device.type != "cpu" or settings.cpu_kernel == "torch" or settings.runner == "stock":
        return None
    try:
        if settings.dtype not in ("auto", "float32"):
            raise KernelUnavailable(f"it computes in float32, not {settings.dtype}")
        instructions = instruction_set(settings.cpu_kernel)
        load_kernel(instructions)
    except KernelUnavailable as reason:
        if settings.cpu_kernel != "auto":
            raise StartupError(f"--cpu-kernel {settings.cpu_kernel} cannot be used: {reason}.") from reason
        log.warning("Serving with torch, without the faster CPU kernel: %s.", reason)
        return None
    return instructions


def _choose_dtype(settings: Settings, device: torch.device, kernel: str | None) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    from bitsandbytes.functional import has_avx512bf16

    return torch.bfloat16 if kernel is None and has_avx512bf16() else torch.float32


def open_runner(settings: Settings, name: str, requested: str) -> Runner:
    """Call this on the thread that will own the device."""
    loader = choose_loader(settings.loader)
    if loader == "unsloth":
        import_unsloth()
    from adapter_hub.model.runners.choice import choose_runner
    from adapter_hub.model.sampling.readout import is_out_of_memory

    device = _choose_device(settings.device)
    kernel = _choose_kernel(settings, device)
    plan = LoadPlan(name, loader, device, _choose_dtype(settings, device, kernel), settings.quant, settings.max_seq)
    try:
        return choose_runner(plan, requested, settings, kernel)
    except HubError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            cure = "Free some, lower --max-seq or --kv-memory, or choose a smaller base."
            raise StartupError(f"{device} ran out of memory while loading {name}. {cure}") from error
        log.debug("Loading failed", exc_info=True)
        raise StartupError(f"{name} could not be loaded with {loader}: {error}") from error
