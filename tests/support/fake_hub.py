"""A Hugging Face Hub on loopback that serves the fixture `folder` as org/model."""

import json
import threading
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

COMMIT = "a" * 40
REVISIONS = ("main", "v1", COMMIT)


class FakeHub(BaseHTTPRequestHandler):
    """Answers the Hub's API for listings and its URLs for files."""

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        if (content := self._answer()) is not None:
            if not self.path.startswith("/api/"):
                self.server.downloads.append(Path(self.path).name)
                self.server.before_body(Path(self.path).name)
            self.wfile.write(content)

    def _answer(self):
        self.server.num_requests += 1
        if self.path.startswith("/api/"):
            return self._list()
        _, _, repo, _, revision, name = unquote(urlsplit(self.path).path).split("/", 5)
        path = self.server.folder / name
        if repo != "model":
            return self._send(*{"gated": (403, "GatedRepo")}.get(repo, (404, "RepoNotFound")))
        if revision not in REVISIONS:
            return self._send(404, "RevisionNotFound")
        if name in self.server.forbidden:
            return self._send(403, None)
        if not path.is_file():
            return self._send(404, self.server.missing_file_code)
        return self._send(200, None, path.read_bytes())

    def _list(self):
        repo, _, rest = urlsplit(self.path).path.removeprefix("/api/models/org/").partition("/")
        if repo not in ("model", "gated"):  # anyone may list a gated repository
            return self._send(404, "RepoNotFound")
        if rest and rest.split("/")[1] not in REVISIONS:
            return self._send(404, "RevisionNotFound")
        folder = self.server.folder
        tree = [
            {
                "type": "file",
                "path": path.relative_to(folder).as_posix(),
                "size": path.stat().st_size,
                "oid": sha1(path.read_bytes()).hexdigest(),
            }
            for path in folder.rglob("*")
            if path.is_file()
        ]
        siblings = [{"rfilename": entry["path"]} for entry in tree]
        info = {"id": "org/model", "sha": self.server.head, "siblings": siblings}
        answer = tree if "/tree/" in self.path else info
        return self._send(200, None, json.dumps(answer).encode())

    def _send(self, status, code, content=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("X-Repo-Commit", COMMIT if COMMIT in self.path else self.server.head)
        self.send_header("ETag", f'"{sha256(content or b"").hexdigest()}"')
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Points huggingface_hub at a `FakeHub` and an empty cache.

    Set `missing_file_code` to None for a mirror's bare 404. Files named in `forbidden` fail to
    download. `before_body` is called with a file's name in the middle of its download.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as hub:
        hub.folder, hub.downloads, hub.forbidden = folder, [], set()
        hub.missing_file_code, hub.head = "EntryNotFound", COMMIT
        hub.num_requests, hub.before_body = 0, lambda name: None
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.snapshot = tmp_path / "cache/models--org--model/snapshots" / COMMIT
        hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.fetch = lambda name: huggingface_hub.hf_hub_download("org/model", name)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()
