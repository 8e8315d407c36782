"""Refuses a foreign Host, a foreign Origin and a wrong key, and answers a browser's CORS checks."""

import hashlib
import hmac
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfer_tune.serve.access import Access
from pinfer_tune.serve.errors import ApiError

HEALTH_PATH = "/health"


def _hashed(key: str) -> bytes:
    """All digests have the same length, so comparing them does not even reveal the key's length."""
    return hashlib.sha256(key.encode()).digest()


def api_key_of(headers: Headers) -> str:
    """As OpenAI's clients send it, or else as Anthropic's do."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return (key.strip() if scheme.lower() == "bearer" else "") or headers.get("x-api-key", "")


def _preflight(headers: Headers) -> Response:
    """The answer to the question that a browser asks, without a key, before a page's request."""
    allowed = {
        "access-control-allow-methods": "GET, POST",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",  # for a public site that calls loopback
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)


async def _send_with_cors_headers(send: Send, origin: str, message: Message) -> None:
    """Without these headers, the browser keeps the answer from the page."""
    if message["type"] == "http.response.start":
        message = {**message, "headers": list(message["headers"])}
        headers = MutableHeaders(scope=message)
        headers["access-control-allow-origin"] = origin
        headers["access-control-expose-headers"] = "retry-after"
        headers.add_vary_header("origin")
    await send(message)


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope), self.app
        if refusal := self._check_host_and_origin(headers):
            await refusal.response()(scope, receive, send)
            return
        if origin := headers.get("origin"):
            send = partial(_send_with_cors_headers, send, origin)
        if origin and scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            answer = _preflight(headers)
        elif scope["path"] != HEALTH_PATH and not self._has_key(headers):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            answer = ApiError(401, message, code="invalid_api_key").response()
        await answer(scope, receive, send)

    def _check_host_and_origin(self, headers: Headers) -> ApiError | None:
        host = headers.get("host", "localhost")  # HTTP/1.0 may omit it, but no browser does
        if not self.access.allows_host(host):
            message = f"the Host {host!r} is not this server's; `serve --allow-host` adds a name"
            return ApiError(403, message, code="host_not_allowed")
        for origin in headers.getlist("origin"):
            if not self.access.allows_origin(origin, host):
                message = f"the Origin {origin!r} is foreign; `serve --allow-origin` allows one"
                return ApiError(403, message, code="origin_not_allowed")
        return None

    def _has_key(self, headers: Headers) -> bool:
        given = _hashed(api_key_of(headers))
        matches = [hmac.compare_digest(given, _hashed(key)) for key in self.access.keys]
        return not matches or any(matches)
