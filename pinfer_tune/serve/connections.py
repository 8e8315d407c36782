"""Bounds on connections, which uvicorn leaves open: their number, buffers and idle time."""

import asyncio
import time
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from pinfer_tune.serve.errors import busy
from pinfer_tune.system.units import KIB

BUFFER_BYTES = 16 * KIB  # for a request's headers, for one read, and for what waits to be written
_PATIENCE_S = 30  # for a client to send its whole request, or to read on
_REFUSAL_S = 5
_SPARE_AFTER_S = 1  # a connection that was in use more lately may be about to be used again


class _SmallReads(asyncio.BufferedProtocol):
    """asyncio would read 256 KiB from every connection before any request could be refused."""

    _buffer = bytearray(BUFFER_BYTES)  # shared, since it is emptied as soon as it is filled

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer


class _Refused(_SmallReads):
    """Says 429, then discards the request: closing on unread bytes would lose the answer."""

    def __init__(self, transport: asyncio.Transport) -> None:
        response = busy("there are too many connections").response()
        lines = [b"HTTP/1.1 429 Too Many Requests", b"connection: close"]
        lines += [b": ".join(header) for header in response.raw_headers]
        transport.write(b"\r\n".join([*lines, b"", response.body]))
        self._timer = asyncio.get_running_loop().call_later(_REFUSAL_S, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()


class Connection(H11Protocol, _SmallReads):
    def __init__(self, most: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._most = most
        self._timer: asyncio.TimerHandle | None = None
        self._answered_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport = cast(asyncio.Transport, transport)
        if len(self.connections) >= self._most and not self._close_a_spare():
            transport.set_protocol(_Refused(transport))
            return
        super().connection_made(transport)
        transport.set_write_buffer_limits(BUFFER_BYTES)
        self._wait_for_client()

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))

    def on_response_complete(self) -> None:
        self._answered_at = time.monotonic()
        self._wait_for_client()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._wait_for_client()
        super().pause_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    @property
    def _in_request(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _close_a_spare(self) -> bool:
        """One client's pool of idle connections must not keep the others out."""
        lately = time.monotonic() - _SPARE_AFTER_S
        for other in cast(set[Connection], self.connections):
            if not other._in_request and other._answered_at < lately:
                other.transport.abort()
                self.connections.discard(other)
                return True
        return False

    def _wait_for_client(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(_PATIENCE_S, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        if not self._in_request or self.cycle.more_body or self.flow.write_paused:
            self.transport.abort()
