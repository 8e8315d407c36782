"""Runs the routes on uvicorn until a signal stops it."""

import asyncio
import socket
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from pinfer_tune.serve.connections import BUFFER_BYTES, Connection, TrackRequests

_KEEP_ALIVE_S = 15  # longer than clients keep theirs, so that they never reuse one as it closes
_SHUTDOWN_S = 5  # for clients to read that the server is stopping
_POLL_S = 0.1  # uvicorn has no event for a signal, and checks its own flag as often


async def serve(
    app: ASGIApp, listener: socket.socket, max_connections: int, stopping: asyncio.Event
) -> None:
    """Sets `stopping` at a signal, since uvicorn alone would wait for the whole queue to drain."""
    connections: set[Connection] = set()
    # Nothing is left to "auto": what happens to be installed must not change the memory.
    config = uvicorn.Config(
        TrackRequests(app),
        http=cast(Any, partial(Connection, connections, max_connections)),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        h11_max_incomplete_event_size=BUFFER_BYTES,
    )
    server = uvicorn.Server(config)

    async def end_requests_at_a_signal() -> None:
        while not server.should_exit:
            await asyncio.sleep(_POLL_S)
        stopping.set()
        await asyncio.sleep(_SHUTDOWN_S)
        for connection in list(connections):
            connection.transport.abort()

    watcher = asyncio.create_task(end_requests_at_a_signal())
    try:
        await server.serve([listener])
    finally:
        watcher.cancel()
