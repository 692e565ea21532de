"""Enough of Hugging Face's API, on loopback, to download one repository from a folder or be refused it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants

_COMMIT = "c0ffee".ljust(40, "0")


@contextmanager
def fake_model_hub(monkeypatch, repo, revision, root):
    """Yields `downloads`, and `refusals`: for a part of a path, the (status, headers) to answer with first."""
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    listing = {"id": repo, "sha": _COMMIT, "siblings": [{"rfilename": n, "size": len(c)} for n, c in files.items()]}
    routes = {f"/{repo}/resolve/{_COMMIT}/{name}": content for name, content in files.items()}
    routes[f"/api/models/{repo}/revision/{revision}"] = json.dumps(listing).encode()
    state = SimpleNamespace(downloads=[], refusals={})

    def answer(path):
        for part, refusals in state.refusals.items():
            if part in path and refusals:
                return *refusals.pop(0), b""
        if path in routes:
            return 200, {"etag": hashlib.sha256(routes[path]).hexdigest(), "x-repo-commit": _COMMIT}, routes[path]
        if f"/{repo}/" not in f"{path}/":
            return 401, {"x-error-message": "Invalid username or password."}, b""
        return 404, {"x-error-code": "EntryNotFound" if "/resolve/" in path else "RevisionNotFound"}, b""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, content = answer(self.path.partition("?")[0])
            self.send_response(status)
            for name, value in (headers | {"content-length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            if "/resolve/" in self.path:
                state.downloads.append(self.path.partition(f"{_COMMIT}/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
