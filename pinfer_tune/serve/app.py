"""The routes, and what every request passes on its way to them."""

import time
from dataclasses import dataclass

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfer_tune.serve.access import Access
from pinfer_tune.serve.errors import ApiError, json_response
from pinfer_tune.serve.exchange import Exchange, Service
from pinfer_tune.serve.guard import HEALTH, Guard
from pinfer_tune.serve.metrics import Metrics


@dataclass(frozen=True)
class _ReadToTheEnd:
    """Sends an early refusal at once, but ends it only when the request has ended.

    Closing on unread bytes resets the connection, and the client would never see the answer.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread = True

        async def read() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def write(message: Message) -> None:
            if unread and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                while unread:
                    await read()
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, read, write)


@dataclass(frozen=True)
class _Completions:
    """A bare ASGI endpoint, since it must watch for a disconnect before it has a response."""

    service: Service
    metrics: Metrics
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await Exchange(self.service, Request(scope, receive), send).run(chat=self.chat)
        self.metrics.requests.labels(status).inc()


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}: {request.method} {request.scope['path']}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response


async def _crash(request: Request, error: Exception) -> Response:
    return ApiError(500, "the request failed; the server's log says why").response()


def make_app(service: Service, metrics: Metrics, access: Access) -> ASGIApp:
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "pinfer-tune",
    }

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != service.model:
            message = f"the only model here is {service.model}"
            return ApiError(404, message, param="model", code="model_not_found").response()
        return json_response(card)

    async def health(request: Request) -> Response:
        if service.queue.failing:
            return ApiError(503, "the last generation failed").response()
        return json_response({"status": "ok"})

    async def scrape(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), headers={"content-type": content_type})

    routes = [
        Route("/v1/completions", _Completions(service, metrics, False), methods=["POST"]),
        Route("/v1/chat/completions", _Completions(service, metrics, True), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route(HEALTH, health),
        Route("/metrics", scrape),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, Exception: _crash})
    return _ReadToTheEnd(Guard(app, access))
