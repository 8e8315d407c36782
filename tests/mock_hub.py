"""The parts of Hugging Face's hub that downloads use, on the loopback interface.

    with MockHub(tmp_path) as hub:
        hub.publish("owner/repo", folder)
        cli("generate", "owner/repo", ..., env=hub.env())

As on the real hub, weights are not sent by the hub itself. It redirects to a storage server, which
has another host name.
"""

import hashlib
import json
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

LARGE_FILES = (".gguf", ".safetensors", ".bin")
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Request:
    server: str  # "hub" or "storage"
    method: str
    path: str
    range: str | None
    authorization: str | None
    file: str | None = None  # its name in the repository, if its content was asked for
    sent_bytes: int = 0  # of that content


@dataclass
class Repository:
    name: str
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)
    token: str | None = None  # with one it is gated: anyone may list its files, but not fetch them


def blob_name(name, content):
    """What the hub's cache calls a file: its SHA-256 if it is large, or else its id in git."""
    if name.endswith(LARGE_FILES):
        return hashlib.sha256(content).hexdigest()
    return _git_id(content)


def _git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub:
    def __init__(self, root):
        self.home = Path(root) / "hf-home"
        self.cache = self.home / "hub"
        self.requests: list[Request] = []
        self.repositories: dict[str, Repository] = {}
        self.honours_ranges = True
        self.is_down = False
        self.claimed_bytes: dict[str, int] = {}  # sizes to list in place of the true ones
        self.stalled = threading.Event()  # set once a download has reached its `stall`
        self._faults: dict[str, list[tuple[str, int]]] = {}
        self._closing = threading.Event()
        self._servers = [_Server(self, role) for role in ("hub", "storage")]
        self.url = f"http://127.0.0.1:{self._servers[0].server_port}"
        self.storage_url = f"http://localhost:{self._servers[1].server_port}"

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def env(self, **more):
        """For a command: this hub, an empty cache of its own, and none of the user's settings."""
        foreign = re.compile(r"HF_.*|HUGGING_?FACE_.*|LLAMA_CACHE|(?i:.*_proxy)")
        kept = {name: value for name, value in os.environ.items() if not foreign.fullmatch(name)}
        ours = {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), "HF_HUB_DISABLE_TELEMETRY": "1"}
        return kept | ours | more

    def publish(self, name, files, *, ref="main", token=None):
        """Adds a commit and returns its hash. `files` is a folder, or paths or bytes by name."""
        if not isinstance(files, dict):
            found = (path for path in Path(files).rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path for path in found}
        contents = {
            file: content if isinstance(content, bytes) else Path(content).read_bytes()
            for file, content in sorted(files.items())
        }
        repository = self.repositories.setdefault(name.lower(), Repository(name))
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit], repository.refs[ref], repository.token = contents, commit, token
        return commit

    def cut(self, file, at_byte, times=1):
        """Drops the connection of the next downloads that pass this byte of the file."""
        self._faults.setdefault(file, []).extend([("cut", at_byte)] * times)

    def stall(self, file, at_byte):
        """The next download that passes this byte waits there, so that a test can kill it."""
        self._faults.setdefault(file, []).append(("stall", at_byte))

    def corrupt(self, file, at_byte):
        """The next download that passes this byte gets it inverted."""
        self._faults.setdefault(file, []).append(("corrupt", at_byte))

    def sent_bytes(self):
        """How much of each file's content was sent, by name."""
        totals = {}
        for request in self.requests:
            if request.sent_bytes:
                totals[request.file] = totals.get(request.file, 0) + request.sent_bytes
        return totals

    def _take_fault(self, file, start, stop):
        for fault in self._faults.get(file, []):
            if start <= fault[1] < stop:
                self._faults[file].remove(fault)
                return fault
        return None, stop


class _Server(ThreadingHTTPServer):
    def __init__(self, hub, role):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.role = hub, role


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.hub, path = self.server.hub, urlsplit(self.path).path
        self.logged = Request(
            self.server.role, self.command, path, self.headers["Range"],
            self.headers["Authorization"],
        )  # fmt: skip
        self.hub.requests.append(self.logged)
        with suppress(ConnectionError):  # a client may hang up once it has enough
            self._route(path)

    def do_HEAD(self):
        self.do_GET()

    def _route(self, path):
        if self.hub.is_down:
            return self._answer(503, {})
        api = _API.fullmatch(path)
        named = api or _FILE.fullmatch(path)
        repository = named and self.hub.repositories.get(named[1].lower())
        if not repository:  # the hub does not tell a missing repository from a private one
            return self._refuse(401, "RepoNotFound")
        if named[1] != repository.name:
            return self._answer(307, {"Location": self.path.replace(named[1], repository.name, 1)})
        revision = unquote(api[3] or "main") if api else unquote(named[2])
        commit = repository.refs.get(revision, revision)
        if re.fullmatch("[0-9a-f]{7,39}", commit):
            commit = next((one for one in repository.commits if one.startswith(commit)), commit)
        if commit not in repository.commits:
            return self._refuse(404, "RevisionNotFound")
        if api:
            return self._list(repository, commit, as_tree=api[2] == "tree")
        return self._file(repository, commit, unquote(named[3]))

    def _list(self, repository, commit, as_tree):
        files = repository.commits[commit]
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
        for name, content in files.items():
            size, git_id = self.hub.claimed_bytes.get(name, len(content)), _git_id(content)
            entry = {"type": "file", "path": name, "size": size, "oid": git_id}
            if name.endswith(LARGE_FILES):
                entry["lfs"] = {"oid": blob_name(name, content), "size": size, "pointerSize": 134}
            entries.append(entry)
        siblings = [{"rfilename": name} for name in files]
        about = {"id": repository.name, "sha": commit, "siblings": siblings}
        found = entries if as_tree else about
        self._answer(200, {"Content-Type": "application/json"}, json.dumps(found).encode())

    def _file(self, repository, commit, name):
        is_hub = self.server.role == "hub"
        if (
            is_hub
            and repository.token
            and self.logged.authorization != f"Bearer {repository.token}"
        ):
            return self._refuse(401, "GatedRepo")
        headers = {"X-Repo-Commit": commit}
        if (content := repository.commits[commit].get(name)) is None:
            return self._refuse(404, "EntryNotFound", headers)
        etag = f'"{blob_name(name, content)}"'
        if is_hub and name.endswith(LARGE_FILES):
            where = f"{self.hub.storage_url}/{repository.name}/resolve/{commit}/{quote(name)}"
            linked = {"X-Linked-Etag": etag, "X-Linked-Size": len(content)}
            return self._answer(302, headers | linked | {"Location": f"{where}?Signature=secret"})
        return self._content(name, content, headers | {"ETag": etag, "Accept-Ranges": "bytes"})

    def _content(self, name, content, headers):
        status, start, stop = 200, 0, len(content)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.logged.range or "")
        if asked and self.hub.honours_ranges:
            status, start, stop = 206, int(asked[1]), min(int(asked[2] or stop) + 1, stop)
            if start >= stop:
                return self._answer(416, {"Content-Range": f"bytes */{len(content)}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        self._start(status, headers, stop - start)
        if self.command == "HEAD":
            return None
        fault, at_byte = self.hub._take_fault(name, start, stop)
        body = content[start:at_byte]
        if fault == "corrupt":
            body += bytes([content[at_byte] ^ 0xFF]) + content[at_byte + 1 : stop]
        self.logged.file, self.logged.sent_bytes = name, len(body)
        self.wfile.write(body)
        if fault == "stall":
            self.hub.stalled.set()
            self.hub._closing.wait()
        return None

    def _refuse(self, status, code, headers=None):
        self._answer(status, {"X-Error-Code": code, "X-Error-Message": code} | (headers or {}))

    def _answer(self, status, headers, body=b""):
        self._start(status, headers, len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def _start(self, status, headers, size):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": size}).items():
            self.send_header(name, str(value))
        self.end_headers()
