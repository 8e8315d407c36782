"""Handles a completion request, from its first byte to the last byte of its answer."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from pinfer_tune.serve.errors import ApiError, json_response
from pinfer_tune.serve.generator import Outcome
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.queue import Queue
from pinfer_tune.serve.replies import Reply, event
from pinfer_tune.serve.requests import Job, RequestParser

T = TypeVar("T")

_CLIENT_LEFT = 499  # nginx's status for a disconnect, which appears only in the metrics
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


@dataclass(frozen=True)
class Service:
    model: str
    parser: RequestParser
    queue: Queue
    metrics: Metrics
    # A chat template can take seconds. The memory budget allows parsing one request at a time.
    parser_thread: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(1, "parser")
    )


@dataclass(frozen=True)
class CompletionEndpoint:
    """A bare ASGI endpoint, since it must watch for a disconnect before it has a response."""

    service: Service
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await _Handler(self.service, Request(scope, receive), send, self.chat).run()
        self.service.metrics.requests.labels(status).inc()


def _job_or_error(parser: RequestParser, body: bytearray, chat: bool) -> Job | ApiError:
    """Returns an error without its traceback, through which a future would keep the parsed body."""
    try:
        return parser.parse(body, chat=chat)
    except ApiError as error:
        return ApiError(error.status, str(error), param=error.param, code=error.code)


class _Handler:
    def __init__(self, service: Service, request: Request, send: Send, chat: bool) -> None:
        self._service, self._request, self._send, self._chat = service, request, send, chat
        self._streaming = False
        self._pieces: list[str] = []

    async def run(self) -> int:
        """Returns the final status. A stream that fails has already sent 200 to its client."""
        try:
            reply, outcome = await self._serve()
        except ClientDisconnect:
            return _CLIENT_LEFT
        except ApiError as error:
            # Sending can take long, and the error's traceback holds on to the request's body.
            status, response, ending = error.status, error.response(), event(error.body)
        else:
            whole = reply.whole("".join(self._pieces), outcome)
            status, response, ending = 200, json_response(whole), reply.last_events(outcome)
        # The place in the queue is free by now, so the client can ask again at once.
        if self._streaming:
            await self._write(ending, last=True)
        else:
            await response(self._request.scope, self._request.receive, self._send)
        return status

    async def _serve(self) -> tuple[Reply, Outcome]:
        self._check_size(int(self._request.headers.get("content-length", 0)))
        # The place is taken first, so that the queue also limits how many bodies are in memory.
        with self._service.queue.place():
            return await self._until_interrupted(self._answer(await self._read_body()))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > (limit := self._service.parser.limits.body_bytes):
            message = f"the body is over the limit of {limit} bytes"
            raise ApiError(413, message, code="request_too_large")

    async def _read_body(self) -> bytearray:
        body = bytearray()
        async for chunk in self._request.stream():
            self._check_size(len(body) + len(chunk))
            body += chunk
        return body

    async def _write(self, events: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def _answer(self, body: bytearray) -> tuple[Reply, Outcome]:
        service = self._service
        parsing = service.parser_thread.submit(_job_or_error, service.parser, body, self._chat)
        try:
            job = await asyncio.wrap_future(parsing)
        finally:
            body.clear()  # if the client has left, the thread's queue would still hold it
        if isinstance(job, ApiError):
            raise job
        reply = Reply(job, service.model)
        on_text = partial(self._stream, reply) if job.stream else self._collect
        return reply, await service.queue.run(job, on_text)

    async def _collect(self, text: str) -> None:
        self._pieces.append(text)

    async def _stream(self, reply: Reply, text: str) -> None:
        """Even the headers wait for the first token, since clients time it by what comes first."""
        if not self._streaming:
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
            self._streaming = True
            await self._write(reply.first_event())
        if text:
            await self._write(reply.text_event(text))

    async def _wait_for_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def _until_interrupted(self, answering: Coroutine[Any, Any, T]) -> T:
        """Cancels `answering` if the client leaves or the server stops."""
        work, left = (
            asyncio.create_task(answering),
            asyncio.create_task(self._wait_for_disconnect()),
        )
        tasks = [work, left, asyncio.create_task(self._service.queue.stopping.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if work in done:
            return work.result()
        raise ClientDisconnect if left in done else ApiError(503, "the server is shutting down")
