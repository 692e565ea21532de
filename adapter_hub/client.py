"""A running hub, as the command line talks to it."""

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from adapter_hub.errors import HubError
from adapter_hub.settings import is_loopback

Json = dict[str, Any]
OnSent = Callable[[int], object]


class Unreachable(HubError):
    code = "unreachable"


class _CountedFile(io.FileIO):
    def __init__(self, path: Path, on_read: OnSent) -> None:
        super().__init__(path)
        self._on_read = on_read

    def read(self, size: int | None = -1, /) -> bytes:
        block = super().read(size)
        self._on_read(len(block))
        return block


def adapter_path(reference: str, action: str = "") -> str:
    return f"/admin/adapters/{quote(reference, safe='@')}{action}"


class Client:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(
            headers=self.headers,
            timeout=httpx.Timeout(None, connect=10),
            trust_env=not is_loopback(urlsplit(self.url).hostname or ""),  # a proxy cannot reach our loopback
        )

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, self.url + path, **options) as response:
                if response.is_error:
                    response.read()
                    raise _error_in(response)
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise Unreachable(
                f"No hub answers at {self.url} ({error}). Start one with `adapter-hub serve`, or give its --url."
            ) from error

    def download(self, path: str, **params: Any) -> bytes:
        with self.open("GET", path, params={k: v for k, v in params.items() if v is not None}) as response:
            return response.read()

    def get(self, path: str, **params: Any) -> Any:
        return json.loads(self.download(path, **params))

    def call(self, method: str, path: str, body: Json | None = None, **options: Any) -> Any:
        with self.open(method, path, json=body, **options) as response:
            content = response.read()
            return json.loads(content) if content and "json" in response.headers["content-type"] else None

    def post(self, path: str, /, **body: Any) -> Any:
        return self.call("POST", path, body)

    def adapter(self, method: str, reference: str, action: str = "", body: Json | None = None) -> Any:
        return self.call(method, adapter_path(reference, action), body)

    def events(self, path: str, **body: Any) -> Iterator[Json]:
        with self.open("POST", path, json=body | {"stream": True}) as response:
            pending = b""
            for received in response.iter_bytes():  # not by lines: httpx also splits them at U+2028
                *lines, pending = (pending + received).split(b"\n")
                for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in event:
                        raise HubError(event["error"]["message"])
                    yield event

    def upload(self, files: dict[str, Path], fields: Json, on_sent: OnSent = int) -> Json:
        with ExitStack() as stack:
            opened = [
                ("file", (name, stack.enter_context(_CountedFile(path, on_sent)))) for name, path in files.items()
            ]
            options = {
                "files": opened,
                "data": {"settings": json.dumps(fields)},
                "params": {"name": fields["name"]},
            }
            return self.call("POST", "/admin/adapters", None, **options)

    def export(self, reference: str, folder: Path) -> str:
        """Returns the version that was written, as NAME@N."""
        with self.open("GET", adapter_path(reference, "/export")) as response:
            zipfile.ZipFile(io.BytesIO(response.read())).extractall(folder)
            return response.headers.get("x-adapter-hub-model", reference)


def _error_in(response: httpx.Response) -> HubError:
    try:
        error = HubError(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        error = HubError(f"{response.url} answered {response.status_code}. Is that an adapter-hub?")
    error.status = response.status_code
    return error
