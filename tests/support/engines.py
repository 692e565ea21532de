"""Running jobs straight through an engine."""

import json
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from adapter_hub.catalog.store import parse_adapter
from adapter_hub.engine.engine import Engine
from adapter_hub.model.kernels.native import kernel
from adapter_hub.model.startup import open_runner
from adapter_hub.settings import MIB, Settings
from tests.support.hubs import wait_for


def needs_kernel(instructions):
    """Marks that skip a test where this CPU cannot run the kernel. Outside CI, so does a failure to build it."""
    chosen = None
    try:
        chosen = kernel.instruction_set(instructions)
        kernel.load_kernel(chosen)
    except kernel.KernelUnavailable as reason:
        if chosen and os.environ.get("CI"):
            raise
        return [pytest.mark.skip(reason=f"no {instructions} kernel: {reason}")]
    return []


@dataclass(frozen=True)
class FolderAdapter:
    folder: Path
    size: int = 1

    @property
    def digest(self):
        return str(self.folder)

    @property
    def manifest(self):
        return self.read().manifest

    def read(self):
        config = json.dumps(json.loads((self.folder / "adapter_config.json").read_text())).encode()
        return parse_adapter(config, bytearray((self.folder / "adapter_model.safetensors").read_bytes()))


@dataclass
class Collected:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    ends: list = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)

    def __call__(self, progress):
        self.tokens += progress.tokens
        self.scores += progress.scores
        if progress.finish:
            self.ends.append(progress)
            self.ended.set()

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def logprobs(self):
        return [token.logprob for token in self.scores + self.tokens]


def run_all(engine, jobs, once_submitted=lambda: None):
    results = [Collected() for _ in jobs]
    for job, result in zip(jobs, results, strict=True):
        engine.submit(job, result)
    once_submitted()
    assert all(result.ended.wait(300) for result in results)
    return results


def run_together(engine, jobs):
    """No job gets a head start while another is being submitted, or its adapter read."""
    engine.pin([(job.adapter, job.precision) for job in jobs if job.adapter])
    wait_for(lambda: {job.digest for job in jobs} <= {None, *engine.stats().resident})
    submitted = threading.Event()
    engine._inbox.put(lambda: submitted.wait(60))  # holds the device thread
    return run_all(engine, jobs, submitted.set)


@contextmanager
def real_engine(base, adjust=None, **options):
    exact = {"loader": "transformers", "quant": "none", "dtype": "float32", "device": "cpu", "kv_memory": 256 * MIB}
    settings = Settings((base,), **exact | options)

    def build():
        runner = open_runner(settings, base, base)
        if adjust:
            adjust(runner)
        return runner

    engine = Engine(build, settings.adapter_memory, settings.max_adapters)
    try:
        engine.ready.result()
        # A kernel that failed its self-check would leave torch to pass the test.
        for kernel_name in (settings.cpu_kernel, settings.gpu_kernel):
            assert (
                kernel_name == "auto"
                or settings.runner in ("auto", "stock")
                or kernel_name in engine.info.runner.lower()
            )
        yield engine
    finally:
        engine.close()
