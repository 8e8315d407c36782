"""Limits that uvicorn does not set: on the number of connections, their buffers, and slow clients.

`Connection` is an asyncio protocol that stands between a socket and uvicorn's HTTP protocol. It
parses no HTTP itself: the ASGI middleware `TrackRequests` tells it when a request begins and ends.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from pinfer_tune.serve.errors import too_busy
from pinfer_tune.system.units import KIB

BUFFER_BYTES = 16 * KIB  # for a request's headers, for one read, and for what waits to be written
_CLIENT_TIMEOUT_S = 30  # for a client to send its whole request, or to go on reading
_REFUSED_TIMEOUT_S = 5  # for a refused client to read its 429
_IDLE_AFTER_S = 1  # a connection that was used more recently may be about to be used again

_read_buffer = bytearray(BUFFER_BYTES)  # shared, since it is emptied as soon as it is filled


def _too_many_connections() -> bytes:
    response = too_busy("there are too many connections").response()
    lines = [b"HTTP/1.1 429 Too Many Requests", b"connection: close"]
    lines += [b": ".join(header) for header in response.raw_headers]
    return b"\r\n".join([*lines, b"", response.body])


class Connection(asyncio.BufferedProtocol):
    """A plain protocol would read 256 KiB from each socket before any request could be refused."""

    def __init__(self, accepted: set["Connection"], limit: int, **for_uvicorn: Any) -> None:
        self._accepted, self._limit, self._for_uvicorn = accepted, limit, for_uvicorn
        self._http: asyncio.Protocol | None = None  # stays None if the connection is refused
        self._timer: asyncio.TimerHandle | None = None
        self._used_at = time.monotonic()
        self._requests = 0  # two overlap for a moment if the client pipelines them
        self._writing_paused = False
        self.body_unread = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if len(self._accepted) >= self._limit and not self._close_an_idle_connection():
            # The request is then read and dropped: closing on unread bytes would lose the answer.
            self.transport.write(_too_many_connections())
            self._restart_timer(_REFUSED_TIMEOUT_S)
            return
        self._accepted.add(self)
        self.transport.set_write_buffer_limits(BUFFER_BYTES)
        # uvicorn copies `app_state` into the scope of each request, as its "state".
        arguments: dict[str, Any] = self._for_uvicorn | {"app_state": {"connection": self}}
        self._http = H11Protocol(**arguments)
        self._http.connection_made(self.transport)
        self._restart_timer(_CLIENT_TIMEOUT_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._accepted.discard(self)
        if self._timer:
            self._timer.cancel()
        http, self._http = self._http, None  # the two refer to each other
        if http:
            http.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> bytearray:
        return _read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._http:
            self._http.data_received(bytes(_read_buffer[:nbytes]))

    def pause_writing(self) -> None:
        self._writing_paused = True
        if self._http:
            self._restart_timer(_CLIENT_TIMEOUT_S)
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._writing_paused = False
        if self._http:
            self._http.resume_writing()

    def request_began(self) -> None:
        self._requests += 1
        self._used_at = time.monotonic()
        self.body_unread = True

    def request_ended(self) -> None:
        self._requests -= 1
        self._used_at = time.monotonic()
        if self._http:
            self._restart_timer(_CLIENT_TIMEOUT_S)

    def _close_an_idle_connection(self) -> bool:
        """One client's idle connections or stalled uploads must not keep the others out."""
        for other in self._accepted:
            is_idle = not other._requests or other.body_unread
            if is_idle and time.monotonic() - other._used_at > _IDLE_AFTER_S:
                other.transport.abort()
                self._accepted.discard(other)
                return True
        return False

    def _restart_timer(self, timeout_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(timeout_s, self._close_if_stalled)

    def _close_if_stalled(self) -> None:
        """A client may wait for the server for any time, but not the other way round."""
        if not self._requests or self.body_unread or self._writing_paused:
            self.transport.abort()


@dataclass(frozen=True)
class TrackRequests:
    """Tells each connection how far its request is, and reads every request to its end.

    An early refusal is sent at once, but is completed only after the request's last byte. Closing
    a socket with unread bytes resets the connection, and the client would never see the answer.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]

        async def read() -> Message:
            message = await receive()
            connection.body_unread = message.get("more_body", False)
            return message

        async def write(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and connection.body_unread:
                await send({**message, "more_body": True})
                while connection.body_unread:
                    await read()
                message = {"type": "http.response.body"}
            await send(message)

        connection.request_began()
        try:
            await self.app(scope, read, write)
        finally:
            connection.request_ended()
