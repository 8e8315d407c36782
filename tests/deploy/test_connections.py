"""Slow and idle clients, against the server's own connection handling with short time-outs."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from pinfer_tune.serve import connections
from pinfer_tune.serve.server import serve
from pinfer_tune.system.units import MIB

TIMEOUT_S, HANG_S = 0.5, 60
GET = b"GET %s HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.fixture(autouse=True)
def short_time_outs(monkeypatch):
    monkeypatch.setattr(connections, "_CLIENT_TIMEOUT_S", TIMEOUT_S)


async def app(scope, receive, send):
    try:
        await Request(scope, receive).body()
    except ClientDisconnect:
        return
    if scope["path"] == "/slow":
        await asyncio.sleep(3 * TIMEOUT_S)
    await Response(bytes(64 * MIB) if scope["path"] == "/large" else b"done")(scope, receive, send)


@asynccontextmanager
async def running(max_connections=2):
    """Yields a function that opens a connection and sends some bytes."""
    writers = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        async def connect(data):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writers.append(writer)
            writer.write(data)
            return reader

        server = asyncio.create_task(serve(app, listener, max_connections, asyncio.Event()))
        try:
            async with asyncio.timeout(HANG_S):
                yield connect
        finally:
            server.cancel()
            for writer in writers:
                writer.close()


@pytest.mark.parametrize(
    "data",
    [b"", b"GET / HT", b"POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"],
    ids=["nothing", "half the headers", "half the body"],
)
def test_a_client_that_stops_sending_is_dropped(data):
    async def check():
        async with running() as connect:
            assert await (await connect(data)).read() == b""

    asyncio.run(check())


def test_a_client_that_stops_reading_is_dropped():
    async def check():
        async with running() as connect:
            reader = await connect(GET % b"/large")
            await reader.readline()
            await asyncio.sleep(3 * TIMEOUT_S)
            assert len(await reader.read()) < 64 * MIB

    asyncio.run(check())


def test_a_client_may_wait_for_slow_answers_to_pipelined_requests():
    async def check():
        async with running() as connect:
            reader = await connect(GET % b"/" + GET % b"/slow")
            assert (await reader.read()).count(b"done") == 2

    asyncio.run(check())


def test_an_idle_connection_is_closed_to_make_room(monkeypatch):
    monkeypatch.setattr(connections, "_CLIENT_TIMEOUT_S", 2 * HANG_S)
    monkeypatch.setattr(connections, "_IDLE_AFTER_S", 0)

    async def check():
        async with running(max_connections=1) as connect:
            idle = await connect(GET % b"/")
            await idle.readuntil(b"done")
            assert (await (await connect(GET % b"/")).readline()).startswith(b"HTTP/1.1 200")
            assert await idle.read() == b""

    asyncio.run(check())


def test_a_connection_too_many_gets_429():
    async def check():
        async with running(max_connections=1) as connect:
            await connect(GET % b"/slow")
            assert (await (await connect(GET % b"/")).readline()).startswith(b"HTTP/1.1 429")

    asyncio.run(check())
