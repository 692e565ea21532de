"""`serve` and `demo`: flags to settings."""

import dataclasses
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from adapter_hub import settings as config
from adapter_hub.cli.config_file import use_config_file
from adapter_hub.cli.options import DataDir, data_dir_or_default, parse_size, split_pair
from adapter_hub.core.adapters import Precision
from adapter_hub.settings import Settings

_LLAMA_DEFAULTS = {"port": 8080, "unknown_model": "default", "llama_server_replies": True}


# llama-server's flags on `serve`, so that a start script changes only the command's name.


def _llama_flag(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="As llama-server spells them", **more)


Model = Annotated[
    str | None,
    _llama_flag("--base, with llama-server's port 8080, its replies, and any name as `model`.", "--model", "-m"),
]
Repository = Annotated[str | None, _llama_flag("The same, for owner/name[:quantization].", "--hf-repo", "-hf")]
File = Annotated[str | None, _llama_flag("A file in that repository.", "--hf-file", "-hff")]
Loras = Annotated[
    list[str] | None, _llama_flag("Register it by its file's name. Their sum is the default model.", "--lora")
]
Unapplied = Annotated[bool, _llama_flag("The base stays the default model.", "--lora-init-without-apply")]
Context = Annotated[int | None, _llama_flag("--max-seq. 0 leaves the default.", "--ctx-size", "-c", min=0)]
Aliases = Annotated[list[str] | None, _llama_flag("Another name for the default model.", "--alias", "-a")]


def _split_commas(values: list[str] | None) -> list[str]:
    """llama-server takes commas as well as repeats."""
    parts = (part for value in values or [] for part in ([value] if Path(value).exists() else value.split(",")))
    return [part.strip() for part in parts if part.strip()]


def _name_loras(paths: list[str], taken: set[str]) -> list[tuple[str, str]]:
    named = []
    for path in paths:
        plain = re.sub(r"[^A-Za-z0-9._+-]+|\.\.+", "-", re.sub(r"(?i)\.gguf$", "", Path(path).absolute().name))
        name = stem = plain.lstrip("._+-")[:180] or "lora"
        while name.lower() in taken:
            name = f"{stem}-{len(taken)}" if name == stem else f"{name}+"
        taken.add(name.lower())
        named.append((name, path))
    return named


def with_llama_flags(settings: Settings, context: typer.Context) -> Settings:
    """Applies llama-server's flags. What is also given under the hub's own name wins over what they imply."""
    flags = context.params

    def is_given(name: str) -> bool:
        return getattr(context.get_parameter_source(name), "name", "DEFAULT") != "DEFAULT"

    if flags["hf_file"] and not flags["hf_repo"]:
        raise typer.BadParameter("--hf-file needs --hf-repo.")
    repo, _, tag = (flags["hf_repo"] or "").partition(":")
    bases = [name for name in (flags["model"], repo and f"{repo}:{flags['hf_file'] or tag or 'latest'}") if name]
    if len(bases) + bool(settings.bases) != 1:
        raise typer.BadParameter("Give the base once: as --base, or as llama-server's -m or -hf.")
    if flags["ctx_size"] and settings.max_seq not in (None, flags["ctx_size"]):
        raise typer.BadParameter("-c and --max-seq are the same option. Give one.")
    aliases = _split_commas(flags["alias"])
    taken = {name.lower() for name in ("base", *aliases, *dict(settings.adapters))}
    loras = _name_loras(_split_commas(flags["lora"]), taken)
    implied: dict[str, Any] = dict(_LLAMA_DEFAULTS) if bases else {}
    if loras and not flags["lora_init_without_apply"]:
        implied["default_model"] = "+".join(dict(loras))[:200]
        if len(loras) > 1 and not is_given("default_model"):  # llama-server applies them all at once
            implied["default_blend"] = tuple(dict(loras))
    return dataclasses.replace(
        settings,
        **{name: value for name, value in implied.items() if not is_given(name)},
        bases=tuple(bases) or settings.bases,
        adapters=(*loras, *settings.adapters),
        aliases=tuple(aliases),
        max_seq=flags["ctx_size"] or settings.max_seq,
    )


# The hub's own flags, and the commands.


_MODEL, _ENGINE, _ACCESS, _CLIENTS, _RAY = (
    "Model",
    "Engine",
    "Access and limits",
    "Clients and logs",
    "Ray Serve",
)
_SOURCES = "Adapter sources"


def _option(variable: str, text: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(envvar=f"ADAPTER_HUB_{variable}", help=text, rich_help_panel=panel, **more)


def _size(variable: str, text: str, panel: str, default: str) -> Any:
    return _option(variable, text, panel, parser=parse_size, metavar="SIZE", show_default=default)


def _is_service_address(text: str | int) -> bool:
    """For a service named adapter-hub, Kubernetes puts the service's own address in ADAPTER_HUB_PORT."""
    return text == os.environ.get("ADAPTER_HUB_PORT") and bool(re.match(r"(tcp|udp|sctp)://", str(text)))


def _parse_port(text: str | int) -> int:
    if _is_service_address(text):
        return Settings.port
    if not str(text).strip().isdecimal() or int(text) > 65535:
        raise typer.BadParameter(f"{text!r} is not a port: a number from 0 to 65535.")
    return int(text)


Host = Annotated[str, _option("HOST", "The address to listen on.")]
Port = Annotated[int, _option("PORT", "0 takes any free port.", parser=_parse_port, metavar="PORT")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        envvar="ADAPTER_HUB_CONFIG",
        help="A TOML file of these flags. Flags and variables beat it.",
        callback=use_config_file,
        is_eager=True,
    ),
]
Loader = Annotated[config.Loader, _option("LOADER", "auto is Unsloth where it is installed.", _MODEL)]


def serve(
    context: typer.Context,
    config_file: ConfigFile = None,
    base: Annotated[
        list[str] | None,
        _option(
            "BASE",
            "A hub id, a folder, a GGUF file or a bare name. Default: the base that --adapter names. "
            "Repeatable with --replicas.",
        ),
    ] = None,
    host: Host = Settings.host,
    port: Port = Settings.port,
    data_dir: DataDir = None,
    adapter: Annotated[list[str] | None, _option("ADAPTER", "Register at start-up.", metavar="NAME=PATH")] = None,
    trained_precision: Annotated[
        Precision | None, _option("TRAINED_PRECISION", "What the base was held in while --adapter was trained.")
    ] = None,
    accept_mismatch: Annotated[
        bool, _option("ACCEPT_MISMATCH", "Serve --adapter, and stored versions, on a base that is not training's.")
    ] = False,
    default_model: Annotated[str, _option("DEFAULT_MODEL", "For requests with no model.")] = Settings.default_model,
    adapter_source: Annotated[
        list[str] | None,
        _option("ADAPTER_SOURCE", "Look for an unknown model at URL/NAME. Repeatable.", _SOURCES, metavar="URL"),
    ] = None,
    source_refresh: Annotated[
        float, _option("SOURCE_REFRESH", "Seconds until a change in a source is served.", _SOURCES, min=0.1)
    ] = Settings.source_refresh,
    source_cache: Annotated[
        int, _size("SOURCE_CACHE", "Fetched adapters kept on disk.", _SOURCES, "50GiB")
    ] = Settings.source_cache,
    loader: Loader = "auto",
    quant: Annotated[
        config.Quant,
        _option("QUANT", "auto loads 4 bits, and the unquantized weights for adapters that need them.", _MODEL),
    ] = "auto",
    revision: Annotated[str | None, _option("REVISION", "The base's branch, tag or commit.", _MODEL)] = None,
    rope_scaling: Annotated[
        str | None, _option("ROPE_SCALING", 'Such as {"rope_type": "linear", "factor": 4}.', _MODEL, metavar="JSON")
    ] = None,
    dtype: Annotated[config.Dtype, _option("DTYPE", "The precision of the arithmetic.", _MODEL)] = "auto",
    device: Annotated[str, _option("DEVICE", "auto, cpu, cuda or cuda:N.", _MODEL)] = "auto",
    max_seq: Annotated[
        int | None, _option("MAX_SEQ", "Context. Default: the base's, up to 32768.", _MODEL, min=2)
    ] = None,
    runner: Annotated[config.RunnerChoice, _option("RUNNER", "auto lets the self-check choose.", _ENGINE)] = "auto",
    cpu_kernel: Annotated[config.CpuKernel, _option("CPU_KERNEL", "auto is the widest here.", _ENGINE)] = "auto",
    gpu_kernel: Annotated[config.GpuKernel, _option("GPU_KERNEL", "auto times both.", _ENGINE)] = "auto",
    max_batch: Annotated[int, _option("MAX_BATCH", "Sequences at once.", _ENGINE, min=1)] = Settings.max_batch,
    step_tokens: Annotated[int | None, _option("STEP_TOKENS", "Tokens in a forward pass.", _ENGINE, min=1)] = None,
    kv_memory: Annotated[int | None, _size("KV_MEMORY", "The KV cache.", _ENGINE, "from free memory")] = None,
    adapter_memory: Annotated[
        int, _size("ADAPTER_MEMORY", "Loaded adapters.", _ENGINE, "2GiB")
    ] = Settings.adapter_memory,
    max_adapters: Annotated[int, _option("MAX_ADAPTERS", "Loaded at once.", _ENGINE, min=1)] = Settings.max_adapters,
    prefix_cache: Annotated[bool, _option("PREFIX_CACHE", "Reuse computed prompt prefixes.", _ENGINE)] = True,
    speculation: Annotated[bool, _option("SPECULATION", "N-gram speculative decoding.", _ENGINE)] = True,
    cuda_graphs: Annotated[bool, _option("CUDA_GRAPHS", "Replay decode steps on a GPU.", _ENGINE)] = True,
    engine_process: Annotated[
        bool | None, _option("ENGINE_PROCESS", "Run the engine in its own process.", _ENGINE, show_default="on a GPU")
    ] = None,
    cache: Annotated[bool, _option("CACHE", "Keep packed weights for later starts.", _MODEL)] = True,
    cache_dir: Annotated[Path | None, _option("CACHE_DIR", "Default: the user's cache folder.", _MODEL)] = None,
    cache_size: Annotated[int, _size("CACHE_SIZE", "That folder's limit.", _MODEL, "20GiB")] = Settings.cache_size,
    api_key: Annotated[list[str] | None, _option("API_KEY", "Guards inference. Repeatable.", _ACCESS)] = None,
    admin_key: Annotated[str | None, _option("ADMIN_KEY", "Guards the catalog and the console.", _ACCESS)] = None,
    adapter_root: Annotated[list[Path] | None, _option("ADAPTER_ROOT", "Paths must lie in these.", _ACCESS)] = None,
    cors_origin: Annotated[list[str] | None, _option("CORS_ORIGIN", "Sites that may call the hub.", _ACCESS)] = None,
    allow_host: Annotated[list[str] | None, _option("ALLOW_HOST", "A proxy's host name.", _ACCESS)] = None,
    max_queue: Annotated[int, _option("MAX_QUEUE", "Sequences in flight.", _ACCESS, min=2)] = Settings.max_queue,
    max_body: Annotated[int, _size("MAX_BODY", "A JSON body, decoded.", _ACCESS, "32MiB")] = Settings.max_body,
    max_upload: Annotated[int, _size("MAX_UPLOAD", "An upload, unpacked.", _ACCESS, "16GiB")] = Settings.max_upload,
    drain_seconds: Annotated[int, _option("DRAIN_SECONDS", "After SIGTERM.", _ACCESS, min=0)] = Settings.drain_seconds,
    unknown_model: Annotated[
        config.UnknownModel,
        _option("UNKNOWN_MODEL", "default serves any name from the default model.", _CLIENTS),
    ] = "error",
    cut_response_event: Annotated[
        config.CutResponseEvent,
        _option("CUT_RESPONSE_EVENT", "The last event of a cut Responses stream.", _CLIENTS),
    ] = "incomplete",
    llama_server_replies: Annotated[
        bool,
        _option(
            "LLAMA_SERVER_REPLIES",
            "Where llama-server and OpenAI spell a reply differently, follow llama-server.",
            _CLIENTS,
        ),
    ] = False,
    delete_on_unload: Annotated[
        bool, _option("DELETE_ON_UNLOAD", "vLLM's unload deletes the adapter, and frees its disk.", _CLIENTS)
    ] = False,
    logprobs_mode: Annotated[
        config.LogprobsMode,
        _option("LOGPROBS_MODE", "processed_logprobs are as sampled: after temperature and truncation.", _CLIENTS),
    ] = "raw_logprobs",
    response_days: Annotated[
        float, _option("RESPONSE_DAYS", "How long stored responses are kept.", _CLIENTS, min=0)
    ] = Settings.response_days,
    log_format: Annotated[config.LogFormat, _option("LOG_FORMAT", "On standard error.", _CLIENTS)] = "text",
    otlp_endpoint: Annotated[
        str | None, _option("OTLP_ENDPOINT", "Send OpenTelemetry traces here.", _CLIENTS, metavar="URL")
    ] = None,
    replicas: Annotated[int, _option("REPLICAS", "Run this many engines for each base.", _RAY, min=0)] = 0,
    ray_address: Annotated[str | None, _option("RAY_ADDRESS", "Default: start a local Ray.", _RAY)] = None,
    model: Model = None,
    hf_repo: Repository = None,
    hf_file: File = None,
    lora: Loras = None,
    lora_init_without_apply: Unapplied = False,
    ctx_size: Context = None,
    alias: Aliases = None,
) -> None:
    """Load a base, and serve it and its adapters."""
    given = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
    given["data_dir"] = data_dir_or_default(data_dir)
    given["cache_dir"] = (cache_dir or config.default_cache_dir()).expanduser().absolute()
    given["api_key"] = _api_keys(api_key, context)
    given["port"] = _port(port, context)
    if ray_address and not replicas:
        raise typer.BadParameter("--ray-address needs --replicas.")
    if replicas and engine_process is False:
        raise typer.BadParameter("Each of --replicas is a process. Leave --no-engine-process out.")
    settings = Settings(
        **given,
        bases=tuple(dict.fromkeys(base or [])),
        adapters=tuple(split_pair(pair, "NAME=PATH") for pair in adapter or []),
        adapter_sources=tuple(dict.fromkeys(adapter_source or [])),
        adapter_roots=tuple(root.expanduser() for root in adapter_root or []),
        cors_origins=tuple(origin.rstrip("/") for origin in cors_origin or []),
        allowed_hosts=tuple(host.lower() for host in allow_host or []),
    )
    if settings.adapters and not (settings.bases or model or hf_repo):
        settings = _with_named_base(settings)
    if (revision or rope_scaling) and len(settings.bases) > 1:
        raise typer.BadParameter("--revision and --rope-scaling are for one --base. Start a hub for each.")
    settings = with_llama_flags(settings, context)
    _prepare_process(settings)
    from adapter_hub import serve as wiring

    if not replicas:
        return wiring.serve(settings)
    from adapter_hub.cluster import serve_on_ray

    serve_on_ray(settings)


def _api_keys(given: list[str] | None, context: typer.Context) -> tuple[str, ...]:
    """The variable holds one key, which may have spaces in it."""
    if getattr(context.get_parameter_source("api_key"), "name", None) == "ENVIRONMENT":
        return (os.environ["ADAPTER_HUB_API_KEY"],)
    return tuple(given or ())


def _port(given: int, context: typer.Context) -> int:
    """A service's address in the variable is no choice of a port, so it does not beat the file's."""
    is_from_variable = getattr(context.get_parameter_source("port"), "name", None) == "ENVIRONMENT"
    if is_from_variable and _is_service_address(os.environ["ADAPTER_HUB_PORT"]):
        return _parse_port((context.default_map or {}).get("port", given))
    return given


def _with_named_base(settings: Settings) -> Settings:
    """With no --base, the one that the first --adapter names. Registration then holds the others to it."""
    from adapter_hub.folders.check.mismatch import named_base

    for name, path in settings.adapters:
        base, revision = named_base(path)
        if not base:
            continue
        is_path = base.startswith((".", "~")) or os.path.isabs(base) or base.count("/") > 1
        if is_path and not os.path.exists(os.path.expanduser(base)):
            raise typer.BadParameter(f"{name} was trained on {base}, which is not on this machine. Give --base.")
        revision = settings.revision or (None if os.path.exists(base) else revision)
        at = f" at revision {revision}" if revision else ""
        print(f"Serving {base}{at}, the base that {name} was trained on.", file=sys.stderr, flush=True)
        return dataclasses.replace(settings, bases=(base,), revision=revision)
    raise typer.BadParameter("No --adapter names the base that it was trained on. Give --base.")


def demo(
    host: Host = Settings.host, port: Port = Settings.port, data_dir: DataDir = None, loader: Loader = "auto"
) -> None:
    """Train two small adapters on this machine, show them answering, and go on serving."""
    from adapter_hub.demo.tasks import BASE

    settings = Settings((BASE,), host, port, data_dir_or_default(data_dir), loader=loader, quant="nf4")
    _prepare_process(settings)
    from adapter_hub.demo.show import run_demo

    run_demo(settings)


def _prepare_process(settings: Settings) -> None:
    from adapter_hub.logs import configure_logs, quiet_libraries

    quiet_libraries()
    configure_logs(settings.log_format)
