"""The server's routes."""

import time

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from pinfer_tune.serve.access import Access
from pinfer_tune.serve.endpoints import BODIES, Endpoint, Service
from pinfer_tune.serve.errors import ApiError, json_response
from pinfer_tune.serve.guard import HEALTH_PATH, Guard


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}: {request.method} {request.scope['path']}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response


async def _internal_error(request: Request, error: Exception) -> Response:
    return ApiError(500, "the request failed; the server's log says why").response()


def make_app(service: Service, access: Access) -> ASGIApp:
    model_card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "pinfer-tune",
        "max_model_len": service.planner.limits.context,
    }

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [model_card]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != service.model:
            message = f"the only model here is {service.model}"
            return ApiError(404, message, param="model", code="model_not_found").response()
        return json_response(model_card)

    async def health(request: Request) -> Response:
        if not service.queue.scheduler.is_healthy:
            return ApiError(503, "the last generation failed").response()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    routes = [
        *(Route(path, Endpoint(service, body), methods=["POST"]) for path, body in BODIES.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route(HEALTH_PATH, health),
        Route("/metrics", metrics),
    ]
    app = Starlette(
        routes=routes, exception_handlers={HTTPException: _no_route, Exception: _internal_error}
    )
    return Guard(app, access)
