"""Ways to change, pack and unpack an adapter's folder."""

import io
import json
import tarfile
import zipfile

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def rekey(old, new):
    return lambda folder: tiny.edit_tensors(folder, lambda ts: {key.replace(old, new): t for key, t in ts.items()})


def with_tensors(**changes):
    return lambda f: tiny.edit_tensors(f, lambda ts: {k: t for k, t in (ts | changes).items() if t is not None})


def with_config(**changes):
    return lambda folder: tiny.edit_config(folder, **changes)


def with_file(name, content, instead_of=None):
    def change(folder):
        if instead_of:
            (folder / instead_of).unlink()
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    return change


def both(first, second):
    return lambda folder: (first(folder), second(folder))


def as_pickle(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


def as_mlx(folder):
    tensors = {
        key.removeprefix("base_model.model.").removesuffix(".weight").lower(): tensor.T.contiguous()
        if tensor.ndim < 3
        else tensor
        for key, tensor in load_file(folder / WEIGHTS).items()
    }
    save_file(tensors, folder / "adapters.safetensors")
    (folder / WEIGHTS).unlink()
    config = {"model": "mlx-community/tiny", "fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 2.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in files.items():
            archive.writestr(member, content)
    return buffer.getvalue()


def tarred(folder, mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        archive.add(folder, ".")
    return buffer.getvalue()


def write_files(folder, files):
    """A dictionary is written as JSON, which is YAML too."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def exported(hub, name, folder):
    zipfile.ZipFile(io.BytesIO(hub.get(f"/admin/adapters/{name}/export").content)).extractall(folder)
    return folder


def warnings_of(record):
    """But for the one about the base's name, which is a folder's here."""
    return "\n".join(warning for warning in record["report"]["warnings"] if "The shapes agree" not in warning)
