"""The catalog's routes, and vLLM's two."""

import asyncio
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import msgspec
from litestar import Response, delete, get, patch, post, put
from litestar.params import FromPath
from litestar.response import Stream
from msgspec import Meta, Struct

from adapter_hub.api.http import uploads
from adapter_hub.api.http.bodies import convert, parse_object, read_body, read_object
from adapter_hub.api.http.paths import unescape
from adapter_hub.api.http.service import Incoming, service_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.core.models import ModelSettings
from adapter_hub.errors import BadRequest
from adapter_hub.folders.search import Checkpoints
from adapter_hub.folders.sources import Source
from adapter_hub.hub.admin import Admin
from adapter_hub.settings import MIB


class Registration(ModelSettings, kw_only=True):
    name: str
    path: str | None = None
    repo: str | None = None
    revision: str | None = None
    subfolder: str = ""
    checkpoints: Checkpoints | None = None
    current: bool = True
    origin: str | None = None


class Promotion(Struct, forbid_unknown_fields=True):
    version: Annotated[int, Meta(ge=1)] | str | None = None


class AliasTarget(Struct, forbid_unknown_fields=True):
    target: str


class VllmAdapter(Struct):
    lora_name: str
    lora_path: str | None = None


_OWN_FIELDS = set(Registration.__struct_fields__) - set(ModelSettings.__struct_fields__)
_TEXT_FIELDS = {field.name for field in msgspec.structs.fields(Registration) if field.type in (str, str | None)}


def _admin(request: Incoming) -> Admin:
    return service_of(request).admin


def _typed(fields: dict[str, str]) -> Json:
    """Query and form values are text. Those that are not meant as text are read as JSON."""
    typed: Json = parse_object(fields.pop("settings", "").encode())
    for name, text in fields.items():
        try:
            typed[name] = text if name in _TEXT_FIELDS else msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            typed[name] = text
    return typed


async def _read_registration(request: Incoming, workspace: Path) -> tuple[Json, Path | None]:
    fields, content_type = _typed(dict(request.query_params)), request.headers.get("content-type", "")
    if isinstance(name := fields.get("name"), str):
        _admin(request).check_new_name(name)  # before a long upload, not after
    start, chunks = await uploads.peek(request.stream())
    limited = uploads.within(chunks, request.content_length, service_of(request).settings.max_upload)
    if content_type.startswith("multipart/") and not start.lstrip().startswith(b"{"):
        upload, more = await uploads.save_form(limited, content_type, workspace)
        return fields | _typed(more), upload
    if uploads.is_archive(start) and "content-encoding" not in request.headers:
        return fields, await uploads.save_archive(limited, workspace)
    return fields | await read_object(request, chunks), None


@post("/admin/adapters", opt={"body": Registration})
async def register(request: Incoming) -> Answer:
    """Register a server folder or a Hugging Face repository, or upload a zip, a tar or a form of files."""
    admin = _admin(request)
    async with admin.workspace() as workspace:
        fields, upload = await _read_registration(request, workspace)
        changes = {name: value for name, value in fields.items() if name not in _OWN_FIELDS}
        ModelSettings().changed(changes)
        body = convert(fields, Registration)
        source = Source(
            body.path, body.repo, upload, body.revision, body.subfolder, body.checkpoints, origin=body.origin
        )
        record = await admin.register(body.name, source, changes, workspace, body.current)
    return Response(record, status_code=201 if record["added"] else 200)


@get("/admin/adapters")
async def list_adapters(request: Incoming) -> Json:
    """Every adapter in the data folder. `base` is null for one that does not fit this hub."""
    return {"object": "list", "data": await asyncio.to_thread(_admin(request).describe_all)}


@get("/admin/adapters/{name:str}")
async def show_adapter(request: Incoming, name: FromPath[str]) -> Json:
    """An adapter with its versions, reports, aliases and history."""
    return _admin(request).describe(unescape(name))


@patch("/admin/adapters/{name:str}", opt={"body": ModelSettings})
async def change_settings(request: Incoming, name: FromPath[str]) -> Json:
    """Change an adapter's settings, or the base's. A null restores the default."""
    return await _admin(request).change_settings(unescape(name), await read_object(request))


@delete("/admin/adapters/{name:str}")
async def delete_adapter(request: Incoming, name: FromPath[str]) -> None:
    """Delete an adapter with all its versions, or one version as `name@2`."""
    await _admin(request).delete(unescape(name))


@post("/admin/adapters/{name:str}/promote", status_code=200, opt={"body": Promotion})
async def promote(request: Incoming, name: FromPath[str]) -> Json:
    """Make a version current: the one in the body or the name, or else the newest."""
    admin, version = _admin(request), (await read_body(request, Promotion)).version
    if version is not None and "@" in name:
        raise BadRequest("Give the version once: in the name or in the body.", "version")
    reference = unescape(name) + ("" if version is None else f"@{version}")
    return admin.describe(await admin.change(admin.catalog.promote, reference))


@post("/admin/adapters/{name:str}/rollback", status_code=200)
async def rollback(request: Incoming, name: FromPath[str]) -> Json:
    """Go back to the version that was current before."""
    admin = _admin(request)
    if await read_object(request):
        raise BadRequest("Rollback takes no fields. To choose a version, promote it.")
    return admin.describe(await admin.change(admin.catalog.roll_back, unescape(name)))


def _zip_export(admin: Admin, reference: str, folder: Path) -> IO[bytes]:
    admin.export(reference, folder)
    file = tempfile.TemporaryFile(dir=folder.parent)  # noqa: SIM115
    with zipfile.ZipFile(file, "w") as archive:
        for path in sorted(folder.iterdir()):
            archive.write(path, path.name)
    file.seek(0)
    return file


@get("/admin/adapters/{name:str}/export")
async def export_adapter(request: Incoming, name: FromPath[str]) -> Answer:
    """A zip of a folder that PEFT loads."""
    admin = _admin(request)
    async with admin.workspace() as workspace:
        file = await asyncio.to_thread(_zip_export, admin, unescape(name), workspace)

    def blocks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(MIB), b"")

    return Stream(blocks(), media_type="application/zip")


@get("/admin/aliases")
async def list_aliases(request: Incoming) -> Json:
    """Each alias and its target."""
    return {"aliases": _admin(request).catalog.records.aliases()}


@put("/admin/aliases/{alias:str}", opt={"body": AliasTarget})
async def set_alias(request: Incoming, alias: FromPath[str]) -> Json:
    """Point an alias at an adapter (it follows the current version), at one version, or at the base."""
    admin, alias = _admin(request), unescape(alias)
    await admin.set_alias(alias, (await read_body(request, AliasTarget)).target)
    return {"alias": alias, "target": admin.catalog.records.aliases().get(alias)}


@delete("/admin/aliases/{alias:str}")
async def remove_alias(request: Incoming, alias: FromPath[str]) -> None:
    """Remove an alias. Its target stays."""
    admin = _admin(request)
    await admin.change(admin.catalog.remove_alias, unescape(alias))


@get("/admin/integrity")
async def integrity(request: Incoming) -> Json:
    """Check the database, and every stored file against its digest."""
    problems = await asyncio.to_thread(_admin(request).catalog.problems)
    return {"ok": not problems, "problems": problems}


@post("/v1/load_lora_adapter", status_code=200, opt={"body": VllmAdapter})
async def load_lora_adapter(request: Incoming) -> str:
    """vLLM's: register `lora_path`, or with no path serve an unloaded adapter again."""
    admin, body = _admin(request), await read_body(request, VllmAdapter, {"load_inplace": (...,)})
    if body.lora_path:
        async with admin.workspace() as workspace:
            await admin.register(body.lora_name, Source(body.lora_path), {}, workspace)
    elif admin.describe(body.lora_name).get("current", True) is None:
        await admin.change(admin.catalog.roll_back, body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


@post("/v1/unload_lora_adapter", status_code=200, opt={"body": VllmAdapter})
async def unload_lora_adapter(request: Incoming) -> str:
    """vLLM's: stop serving a name. Its versions stay in the catalog."""
    admin, body = _admin(request), await read_body(request, VllmAdapter, {"lora_int_id": (...,)})
    await admin.unload(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


ROUTES = (
    *(
        register,
        list_adapters,
        show_adapter,
        change_settings,
        delete_adapter,
        promote,
        rollback,
        export_adapter,
    ),
    *(list_aliases, set_alias, remove_alias, integrity, load_lora_adapter, unload_lora_adapter),
)
