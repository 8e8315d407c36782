"""Starts a server at an address of its own, and waits until it is ready. This runs in a worker."""

import http
import ipaddress
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from pinfer_tune.results.launch import Launch
from pinfer_tune.system.errors import RunError
from pinfer_tune.targets.external.connection import Api, Connection
from pinfer_tune.targets.external.watching import Bounds, Child, watched

# These stand for the address until it is chosen. No real argument can hold a NUL.
PORT, SOCKET = "\0port\0", "\0socket\0"

_LOOPBACK = "127.0.0.1"
_POLL_S, _PORTS_TRIED, _LONGEST_SOCKET_FOLDER = 0.05, 3, 70
_REFUSALS = (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN, http.HTTPStatus.NOT_FOUND)


@dataclass(frozen=True)
class Server:
    """Its launch, its set-up and its files may each hold PORT or SOCKET."""

    launch: Launch
    api: Api = field(default_factory=Api)
    health: str = "/health"
    setup: tuple[str, ...] = ()  # a command to run once it is healthy
    files: Mapping[Path, str] = field(default_factory=dict)  # to write before it starts


@contextmanager
def private_socket() -> Iterator[str]:
    """An address for a server, in a new folder that only this user can enter."""
    too_long = len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_SOCKET_FOLDER
    with TemporaryDirectory(dir="/tmp" if too_long else None) as folder:
        yield str(Path(folder, "server.sock"))


def _free_port(wanted: int = 0) -> int | None:
    with suppress(OSError), socket.create_server((_LOOPBACK, wanted)) as probe:
        return int(probe.getsockname()[1])
    return None


def _check_loopback(name: str, ip: str) -> None:
    host = ipaddress.ip_address(ip)
    if not (getattr(host, "ipv4_mapped", None) or host).is_loopback:
        raise RunError(
            f"{name} listens on {ip}, where other machines can reach it; "
            f"have its description tell it to listen on {_LOOPBACK} only"
        )


def _listening(child: Child, api: Api, port: int, path: str) -> Connection | None:
    """Only one of our own processes counts, so nothing is sent to another that took the port."""
    if not port:
        server = psutil.Process(child.process.pid)
        connection = Connection(child, server, socket.AF_UNIX, path, api)
        return connection if Path(path).is_socket() else None
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for one in process.net_connections("tcp"):
                if one.status == psutil.CONN_LISTEN and one.laddr and one.laddr.port == port:
                    _check_loopback(child.name, one.laddr.ip)
                    found.append(Connection(child, process, one.family, (one.laddr.ip, port), api))
    return found[0] if found else None


def _await_listener(child: Child, api: Api, port: int, path: str) -> Connection:
    while child.process.poll() is None:
        if connection := _listening(child, api, port, path):
            return connection
        time.sleep(_POLL_S)
    raise child.failure()


def _await_health(child: Child, server: Server, port: int, path: str) -> Connection:
    """The listener is found anew each time, since a server may reopen its port as it starts."""
    while True:
        connection = _await_listener(child, server.api, port, path)
        if (status := connection.status(server.health)) == http.HTTPStatus.OK:
            return connection
        if status in _REFUSALS:
            raise RunError(f"{child.name} answered {status} at its health path, {server.health}")
        time.sleep(_POLL_S)


def _placed(text: str, port: int, path: str) -> str:
    return text.replace(PORT, str(port)).replace(SOCKET, path)


@contextmanager
def _started(server: Server, bounds: Bounds, port: int, path: str) -> Iterator[Child]:
    for file, content in server.files.items():
        file.write_bytes(os.fsencode(_placed(content, port, path)))
    launch = Launch(
        tuple(_placed(word, port, path) for word in server.launch.command),
        {name: _placed(value, port, path) for name, value in server.launch.environment.items()},
    )
    with watched(launch, bounds) as child:
        yield child


@contextmanager
def serving(server: Server, bounds: Bounds) -> Iterator[Connection]:
    """If another process takes the port before the server does, it starts again on a new one."""
    uses_port = any(PORT in word for word in (*server.launch.arguments, *server.files.values()))
    for _ in range(_PORTS_TRIED):
        port, has_listened = _free_port() if uses_port else 0, False
        if port is None:
            raise RunError(f"there is no free port on {_LOOPBACK}")
        try:
            with private_socket() as path, _started(server, bounds, port, path) as child:
                _await_listener(child, server.api, port, path)
                has_listened = True
                connection = _await_health(child, server, port, path)
                if server.setup:
                    child.set_up([_placed(word, port, path) for word in server.setup])
                yield connection
        except RunError:
            if has_listened or not uses_port or _free_port(port):
                raise
        else:
            return
    raise RunError(f"another process took the server's port, {_PORTS_TRIED} times in a row")
