"""Errors in the form that OpenAI's and Anthropic's clients expect."""

import json
from typing import Any

from starlette.responses import Response

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.json_objects import FieldError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(content: object, status: int = 200) -> Response:
    """Escaped to ASCII, since an error may quote a lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(content), status, media_type="application/json")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, default_type)
        return {
            "type": "error",  # for Anthropic's clients
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code},
        }

    def response(self) -> Response:
        response = json_response(self.body, self.status)
        response.headers.update(_HEADERS.get(self.status, {}))
        return response


def bad_request(error: InputError) -> ApiError:
    if isinstance(error, FieldError):
        return ApiError(400, str(error), param=error.field, code=error.code)
    return ApiError(400, str(error))


def too_busy(reason: str) -> ApiError:
    return ApiError(429, f"{reason}; try again later", code="rate_limit_exceeded")
