"""Everything that `serve` can be told, and the limits that it cannot."""

import ipaddress
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import platformdirs

from adapter_hub.errors import StartupError

MIB = 1 << 20
GIB = 1 << 30

MAX_NESTING = 64
MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_OPTIONS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_IMAGES = 32
MAX_IMAGE_BYTES = 20 * MIB
MAX_IMAGE_PIXELS = 40_000_000
MAX_REQUEST_PIXELS = 160_000_000
MAX_SCHEMA_BYTES = 256 << 10
MAX_LOGPROB_ENTRIES = 2_000_000
MAX_ARCHIVE_FILES = 10_000
MAX_EVAL_ROWS = 100_000

Loader = Literal["auto", "unsloth", "transformers"]
Quant = Literal["auto", "nf4", "none"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
RunnerChoice = Literal["auto", "packed", "generic", "stock"]
CpuKernel = Literal["auto", "avx512", "avx2", "neon", "torch"]
GpuKernel = Literal["auto", "triton", "torch"]
UnknownModel = Literal["error", "default"]
CutResponseEvent = Literal["incomplete", "completed"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
LogFormat = Literal["text", "json"]


def default_data_dir() -> Path:
    return platformdirs.user_data_path("adapter-hub", appauthor=False)


def default_cache_dir() -> Path:
    return Path(os.environ.get("ADAPTER_HUB_CACHE_DIR") or platformdirs.user_cache_path("adapter-hub", appauthor=False))


@dataclass(frozen=True)
class Settings:
    bases: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    data_dir: Path = field(default_factory=default_data_dir)
    adapters: tuple[tuple[str, str], ...] = ()
    trained_precision: Literal["nf4", "unquantized"] | None = None  # of `adapters`
    accept_mismatch: bool = False  # of `adapters`, and of stored versions
    default_model: str = "base"
    unknown_model: UnknownModel = "error"
    adapter_sources: tuple[str, ...] = ()  # URLs or folders, where an unknown model is looked for
    source_refresh: float = 30  # seconds
    source_cache: int = 50 * GIB

    loader: Loader = "auto"
    quant: Quant = "auto"
    revision: str | None = None
    rope_scaling: str | None = None  # JSON
    dtype: Dtype = "auto"
    device: str = "auto"
    max_seq: int | None = None
    runner: RunnerChoice = "auto"
    cpu_kernel: CpuKernel = "auto"
    gpu_kernel: GpuKernel = "auto"
    max_batch: int = 64
    step_tokens: int | None = None
    kv_memory: int | None = None
    adapter_memory: int = 2 * GIB
    max_adapters: int = 64
    prefix_cache: bool = True
    speculation: bool = True
    cuda_graphs: bool = True
    engine_process: bool | None = None  # None: on a GPU
    cache: bool = True
    cache_dir: Path = field(default_factory=default_cache_dir)
    cache_size: int = 20 * GIB

    api_key: str | tuple[str, ...] | None = field(default=None, repr=False)  # any one of several opens
    admin_key: str | None = field(default=None, repr=False)
    adapter_roots: tuple[Path, ...] = ()
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_queue: int = 4096
    max_body: int = 32 * MIB
    max_upload: int = 16 * GIB
    drain_seconds: int = 30
    log_format: LogFormat = "text"
    otlp_endpoint: str | None = field(default=None, repr=False)  # a URL may hold a password
    response_days: float = 30
    cut_response_event: CutResponseEvent = "incomplete"
    llama_server_replies: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    delete_on_unload: bool = False

    replicas: int = 0
    ray_address: str | None = None

    default_blend: tuple[str, ...] = ()  # adapters whose sum is registered as the default model at start-up
    aliases: tuple[str, ...] = ()  # pointed at the default model at start-up

    @property
    def api_keys(self) -> list[str]:
        keys = [self.api_key] if isinstance(self.api_key, str) else self.api_key or ()
        return [key for key in keys if key]

    @property
    def rope(self) -> dict[str, Any] | None:
        """`rope_scaling`, under the keys that transformers now uses."""
        if not self.rope_scaling:
            return None
        try:
            scaling = json.loads(self.rope_scaling)
        except ValueError:
            scaling = None
        if not isinstance(scaling, dict) or scaling.keys().isdisjoint(("rope_type", "type", "full_attention")):
            raise StartupError("""--rope-scaling takes JSON such as '{"rope_type": "linear", "factor": 4}'.""")
        if "type" in scaling:
            scaling.setdefault("rope_type", scaling.pop("type"))
        return scaling

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
