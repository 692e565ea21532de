"""Enough of Hugging Face's API, on loopback, to download one repository from a folder."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

_COMMIT = "c0ffee".ljust(40, "0")


@contextmanager
def fake_model_hub(monkeypatch, repo, revision, root):
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    listing = {"id": repo, "sha": _COMMIT, "siblings": [{"rfilename": n, "size": len(c)} for n, c in files.items()]}
    routes = {f"/{repo}/resolve/{_COMMIT}/{name}": content for name, content in files.items()}
    routes[f"/api/models/{repo}/revision/{revision}"] = json.dumps(listing).encode()
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = routes.get(self.path.partition("?")[0], b"")
            self.send_response(200 if content else 404)
            self.send_header("content-length", str(len(content)))
            self.send_header("etag", hashlib.sha256(content).hexdigest())
            self.send_header("x-repo-commit", _COMMIT)
            self.end_headers()
            return content

        def do_GET(self):
            if "/resolve/" in self.path:
                downloads.append(self.path.partition(f"{_COMMIT}/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield downloads
        finally:
            server.shutdown()
