"""A pretend Hugging Face Hub on loopback, for tests. It serves folders as repositories, and can be made to misbehave.

    with MockHub() as hub:
        commit = hub.push("someone/model", folder)  # moves `main`
        hub.failure_rate = 0.3
        ...  # run a server with the variables of hub.environment(cache)

It speaks as much of the Hub's API as `huggingface_hub` needs to resolve a revision, list a commit and download files.
"""

import hashlib
import json
import random
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/(?P<route>revision|tree|xet-read-token)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass(frozen=True)
class _File:
    path: Path
    size: int
    sha256: str


class MockHub:
    """The attributes that say how it misbehaves may be changed at any time, from any thread."""

    def __init__(self, seed: int = 0) -> None:
        self.failure_rate = 0.0  # the share of requests that get one of `failure_statuses`
        self.failure_statuses: tuple[int, ...] = (429, 500, 502, 503)
        self.failures = 0  # this many of the next requests fail, whatever the rate
        self.retry_after: int | None = None  # sent with each failure
        self.hang_rate = 0.0  # the share of requests that get no answer at all
        self.stalls = 0  # this many of the next downloads of weights stop half way, and stay open
        self.seconds_per_download = 0.0  # a file of weights is sent in ten parts over this time
        self.xet = False  # whether weights are offered through Xet too, whose storage here never answers
        self.gated: set[str] = set()  # the repositories whose files are refused
        self.requests: list[str] = []  # such as "GET /api/models/someone/model/revision/main"
        self._branches: dict[str, dict[str, str]] = {}
        self._commits: dict[tuple[str, str], dict[str, _File]] = {}
        self._random, self._lock, self._closed = random.Random(seed), threading.Lock(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, repo: str, folder: Path, branch: str = "main") -> str:
        """Makes a commit of the folder's files, and moves the branch to it. The files must not change afterwards."""
        files = {}
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            files[path.relative_to(folder).as_posix()] = _File(path, path.stat().st_size, digest)
        commit = hashlib.sha1(repr((repo, len(self._commits), files)).encode()).hexdigest()
        self._commits[repo, commit] = files
        self.move(repo, branch, commit)
        return commit

    def move(self, repo: str, branch: str, commit: str) -> None:
        self._branches.setdefault(repo, {})[branch] = commit

    def environment(self, home: Path) -> dict[str, str]:
        """The variables that make another process use this Hub, with its cache under `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def close(self) -> None:
        """From now on, connections are refused."""
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self, counter: str) -> bool:
        with self._lock:
            left = getattr(self, counter)
            setattr(self, counter, max(0, left - 1))
        return left > 0


class _Handler(BaseHTTPRequestHandler):
    hub: MockHub

    def do_GET(self) -> None:
        hub, path = self.hub, urlsplit(self.path).path
        hub.requests.append(f"{self.command} {path}")
        with suppress(ConnectionError):  # the client has given up
            if path.startswith("/xet/") or hub._random.random() < hub.hang_rate:
                hub._closed.wait()
            elif hub._take("failures") or hub._random.random() < hub.failure_rate:
                wait = {} if hub.retry_after is None else {"Retry-After": hub.retry_after}
                self._reply(hub._random.choice(hub.failure_statuses), wait)
            else:
                self._route(path)

    do_HEAD = do_POST = do_GET

    def _route(self, path: str) -> None:
        hub = self.hub
        if not (asked := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self._reply(404)
        repo, revision = asked["repo"], unquote(asked["revision"] or "main")
        if repo not in hub._branches:
            return self._reply(401)  # the Hub tells a stranger no more than it would of a private repository
        commit = hub._branches[repo].get(revision, revision)
        if (files := hub._commits.get((repo, commit))) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if asked["route"] in (None, "revision"):
            siblings = [{"rfilename": name, "size": file.size} for name, file in files.items()]
            return self._reply(200, body={"id": repo, "sha": commit, "siblings": siblings})
        if asked["route"] == "tree":
            listed = [{"type": "file", "path": name, "size": f.size, "oid": f.sha256[:40]} for name, f in files.items()]
            return self._reply(200, body=listed)
        if repo in hub.gated:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if asked["route"] == "xet-read-token":
            access = {"X-Xet-Cas-Url": f"{hub.url}/xet", "X-Xet-Access-Token": "none", "X-Xet-Token-Expiration": 2**32}
            return self._reply(200, access)
        if not (file := files.get(unquote(asked["name"]))):
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self._send_file(file, repo, commit)

    def _send_file(self, file: _File, repo: str, commit: str) -> None:
        hub, weights = self.hub, file.path.suffix in (".safetensors", ".bin")
        headers: dict[str, Any] = {"X-Repo-Commit": commit, "ETag": f'"{file.sha256}"'}
        if weights and hub.xet:
            token = f"{hub.url}/api/models/{repo}/xet-read-token/{commit}"
            headers |= {"X-Xet-Hash": file.sha256, "X-Xet-Refresh-Route": token}
        start, stop = 0, file.size
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(part[1]), min(int(part[2] or stop) + 1, stop)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        self._reply(206 if part else 200, headers | {"Content-Length": stop - start})
        if self.command == "HEAD":
            return
        whole_weights = weights and stop == file.size
        stalls, tenth = whole_weights and hub._take("stalls"), (stop - start) // 10 + 1
        with file.path.open("rb") as source:
            source.seek(start)
            for number in range(10):
                if stalls and number == 5:
                    hub._closed.wait()
                    return
                self.wfile.write(source.read(min(tenth, stop - source.tell())))
                hub._closed.wait(hub.seconds_per_download / 10 * whole_weights)

    def _reply(self, status: int, headers: dict[str, Any] | None = None, body: Any = None) -> None:
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_: Any) -> None:
        pass
