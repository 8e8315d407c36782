"""One completion request, from its first byte to the last of its answer."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from pinfer_tune.serve.errors import ApiError, json_response
from pinfer_tune.serve.generator import Outcome
from pinfer_tune.serve.prompts import Prompts
from pinfer_tune.serve.queue import Queue
from pinfer_tune.serve.replies import Reply, event
from pinfer_tune.serve.requests import Job, parse

T = TypeVar("T")

_CLIENT_LEFT = 499  # never sent; the usual name for it in metrics
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


@dataclass(frozen=True)
class Service:
    model: str
    prompts: Prompts
    queue: Queue
    # A chat template can take seconds. One thread, since the memory allows one request at a time.
    parser: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "parser"))


def _parsed(body: bytearray, prompts: Prompts, chat: bool) -> Job | ApiError:
    """A refusal comes without its traceback, or a future would keep the parsed body alive."""
    try:
        return parse(body, prompts, chat=chat)
    except ApiError as error:
        return ApiError(error.status, str(error), param=error.param, code=error.code)


class Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._send = service, request, send
        self._streaming = False
        self._pieces: list[str] = []

    async def run(self, *, chat: bool) -> int:
        """Gives the status that it ended with, which for a stream may not be the one it sent."""
        try:
            reply, outcome = await self._serve(chat=chat)
        except ClientDisconnect:
            return _CLIENT_LEFT
        except ApiError as error:
            # Sending can take long, and the error's traceback holds on to the request's body.
            status, response, ending = error.status, error.response(), event(error.body)
        else:
            whole = reply.whole("".join(self._pieces), outcome)
            status, response, ending = 200, json_response(whole), reply.ending(outcome)
        # The place is free by now, for a client that asks again as soon as it has this answer.
        if self._streaming:
            await self._write(ending, last=True)
        else:
            await response(self._request.scope, self._request.receive, self._send)
        return status

    async def _serve(self, *, chat: bool) -> tuple[Reply, Outcome]:
        service = self._service
        self._check_size(int(self._request.headers.get("content-length", 0)))
        with service.queue.place():  # before the body, so that the queue bounds those too
            return await self._while_wanted(self._answer(await self._body(), chat=chat))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > (limit := self._service.prompts.limits.body_bytes):
            message = f"the body is over the limit of {limit} bytes"
            raise ApiError(413, message, code="request_too_large")

    async def _body(self) -> bytearray:
        body = bytearray()
        async for chunk in self._request.stream():
            self._check_size(len(body) + len(chunk))
            body += chunk
        return body

    async def _write(self, events: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def _answer(self, body: bytearray, *, chat: bool) -> tuple[Reply, Outcome]:
        service = self._service
        parsing = service.parser.submit(_parsed, body, service.prompts, chat)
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
            await self._write(reply.opening())
        if text:
            await self._write(reply.piece(text))

    async def _disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def _while_wanted(self, answering: Coroutine[Any, Any, T]) -> T:
        """Gives up when the client leaves, or the server stops."""
        work, left = asyncio.create_task(answering), asyncio.create_task(self._disconnect())
        tasks = [work, left, asyncio.create_task(self._service.queue.closing.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if work in done:
            return work.result()
        raise ClientDisconnect if left in done else ApiError(503, "the server is shutting down")
