"""Handles a POST, from its first byte to the last byte of its answer."""

import asyncio
import json
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.serve.connections import BUFFER_BYTES
from pinfer_tune.serve.errors import ApiError, bad_request
from pinfer_tune.serve.guard import api_key_of
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.planning import Plan, Planner
from pinfer_tune.serve.protocols import anthropic, chat, completions, responses, tokens
from pinfer_tune.serve.protocols.bodies import Generation, Question
from pinfer_tune.serve.queue import Place, Queue
from pinfer_tune.serve.replies import Reply, json_pieces
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.json_objects import MAX_DEPTH, is_too_deep

T = TypeVar("T")
Body = type[Generation] | type[Question]

BODIES: Mapping[str, Body] = {
    "/v1/chat/completions": chat.Body,
    "/v1/completions": completions.Body,
    "/v1/responses": responses.Body,
    "/v1/messages": anthropic.Body,
    "/v1/messages/count_tokens": anthropic.Count,
    "/tokenize": tokens.Tokenize,
    "/detokenize": tokens.Detokenize,
}
_CLIENT_LEFT = 499  # nginx's status for a disconnect, which appears only in the metrics
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


@dataclass(frozen=True)
class Service:
    model: str
    planner: Planner
    queue: Queue
    metrics: Metrics
    # A chat template can take seconds. The memory budget allows parsing one request at a time.
    parser_thread: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(1, "parser")
    )


@dataclass(frozen=True)
class Endpoint:
    """A bare ASGI endpoint, since it must watch for a disconnect before it has a response."""

    service: Service
    body: Body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await _Handler(self, Request(scope, receive), send).run()
        self.service.metrics.requests.labels(status).inc()

    def parse(self, body: bytearray, api_key: str) -> tuple[Plan, Reply] | Json | ApiError:
        """Returns an error without its traceback, through which a future would keep the body."""
        planner = self.service.planner
        try:
            given = self.body.of(_read_json(body))
            if isinstance(given, Question):
                return given.answer(planner)
            plan = planner.plan(given.request(), api_key)
            return plan, given.reply(self.service.model, planner.tokenizer)
        except InputError as error:
            return bad_request(error)


def _read_json(body: bytearray) -> object:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if is_too_deep(content):
        raise InputError(f"the body is nested more than {MAX_DEPTH} deep")
    return content


class _Handler:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self._endpoint, self._service = endpoint, endpoint.service
        self._request, self._send = request, send
        self._stream: Reply | None = None
        self._has_begun, self._unsent = False, bytearray()

    async def run(self) -> int:
        """Returns the final status. A stream that fails has already sent 200 to its client."""
        status, response = 200, None
        try:
            await self._serve()
        except ClientDisconnect:
            return _CLIENT_LEFT
        except ApiError as error:
            # Sending can take long, and the error's traceback holds on to the request's body.
            status, response = error.status, error.response()
            self._unsent = bytearray(self._stream.failure(error).encode() if self._stream else b"")
        # The place in the queue is free by now, so the client can ask again at once.
        if response and not self._has_begun:
            await response(self._request.scope, self._request.receive, self._send)
        else:
            await self._flush(last=True)
        return status

    async def _serve(self) -> None:
        self._check_size(int(self._request.headers.get("content-length", 0)))
        # The place is taken first, so that the queue also limits how many bodies are in memory.
        with self._service.queue.place() as place:
            body = await self._unless(self._read_body(), self._fail_if_lost(place))
            place.uploading_since = None
            await self._unless(self._answer(body), self._fail_at_disconnect())

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > (limit := self._service.planner.limits.body_bytes):
            message = f"the body is over the limit of {limit} bytes"
            raise ApiError(413, message, code="request_too_large")

    async def _read_body(self) -> bytearray:
        body = bytearray()
        async for chunk in self._request.stream():
            self._check_size(len(body) + len(chunk))
            body += chunk
        return body

    async def _answer(self, body: bytearray) -> None:
        service, key = self._service, api_key_of(self._request.headers)
        try:
            parsed = await asyncio.wrap_future(
                service.parser_thread.submit(self._endpoint.parse, body, key)
            )
        finally:
            body.clear()  # if the client has left, the thread's queue would still hold it
        if isinstance(parsed, ApiError):
            raise parsed
        if isinstance(parsed, dict):
            await self._write(json_pieces(parsed))
            return
        (plan, reply), queue = parsed, service.queue
        self._stream = reply if reply.stream else None
        async with (
            queue.room_for_answers(plan),
            aclosing(queue.updates(plan, reply.add_answer)) as new,
        ):
            # Even the headers wait for the first token, since clients time it by what comes first.
            async for update in new:
                await self._write(reply.take(update))
                if reply.stream:
                    await self._flush()
            await self._write(reply.ending())

    async def _write(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            self._unsent += piece.encode()
            if len(self._unsent) > BUFFER_BYTES:
                await self._flush()
                await asyncio.sleep(0)

    async def _flush(self, *, last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun, headers = True, _STREAM_HEADERS if self._stream else _JSON_HEADERS
            if last and not self._stream:
                headers = [*headers, (b"content-length", b"%d" % len(self._unsent))]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        body, self._unsent = bytes(self._unsent), bytearray()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _fail_if_lost(self, place: Place) -> None:
        await place.lost.wait()
        raise ApiError(408, "the body arrived too slowly, while other requests were waiting")

    async def _fail_at_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def _fail_at_shutdown(self) -> None:
        await self._service.queue.stopping.wait()
        raise ApiError(503, "the server is shutting down")

    async def _unless(
        self, working: Coroutine[Any, Any, T], failing: Coroutine[Any, Any, None]
    ) -> T:
        """Cancels `working` if `failing` raises its error first, or the server stops."""
        work = asyncio.create_task(working)
        tasks = [work, *map(asyncio.create_task, (failing, self._fail_at_shutdown()))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        errors = [task.exception() for task in tasks if not task.cancelled()]
        if error := errors[0]:
            raise error
        return work.result()
