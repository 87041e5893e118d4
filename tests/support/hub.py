"""A stand-in for the Hugging Face Hub on a local port, so that the real client library takes part in the tests."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

REPOSITORY = "owner/model"
_ROUTE = re.compile(
    rf"/(?:api/models/)?{REPOSITORY}(?:/(?P<kind>resolve|tree|revision)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


class Request(NamedTuple):
    method: str
    file: str
    token: str | None


def _sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """`failures` gives a status by file name, or under "*" for every request. `on_request` sees each beforehand."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches, self.commits, self.failures, self.requests, self.on_request = {}, {}, {}, [], lambda _: None
        self.sent = 0  # bytes

    def publish(self, folder, branch="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.branches[branch] = commit = _sha(repr(len(self.commits)).encode())
        self.commits[commit] = files

    def downloaded(self):
        return {request.file for request in self.requests if request.method == "GET" and request.file}

    def answer(self, path):
        """(status, headers, body)."""
        if (route := _ROUTE.fullmatch(path)) is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        name, revision = route["file"], route["revision"] or "main"
        if status := self.failures.get(name) or self.failures.get("*"):
            return status, {}, b""
        if (files := self.commits.get(commit := self.branches.get(revision, revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route["kind"] == "tree":
            listed = [
                {"type": "file", "path": key, "size": len(data), "oid": _sha(data)} for key, data in files.items()
            ]
            return 200, {}, json.dumps(listed).encode()
        if route["kind"] != "resolve":
            about = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            return 200, {}, json.dumps(about).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"ETag": f'"{_sha(files[name])}"', "X-Repo-Commit": commit}, files[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = _ROUTE.fullmatch(path)
        request = Request(self.command, route and route["file"], self.headers.get("Authorization"))
        self.server.on_request(request)
        self.server.requests.append(request)
        status, headers, body = self.server.answer(path)
        if status == 200 and (last := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))):
            status, body = 206, body[: int(last[1]) + 1]
        self.server.sent += len(body) * (self.command == "GET")
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """With an empty cache, a stored token, and no pause between retries."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    settings |= {"HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub")), "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setenv("HF_TOKEN", "stored")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()
