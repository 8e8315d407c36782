"""HTTP to a server that we started. It uses no proxy, and follows no redirect."""

import http.client
import json
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil

from pinfer_tune.system.errors import RunError
from pinfer_tune.system.units import MIB
from pinfer_tune.targets.external.watching import Child, QuotingError, last_words

_MOST_BYTES = 16 * MIB  # of a reply, or of one event of a stream
_CLIENT_ERRORS = range(400, 500)
_TEXT_FIELDS = ("text", "content", "reasoning_content", "reasoning", "tool_calls")


class RefusedError(QuotingError):
    """The server answered 4xx: it is running, but does not take this request."""


@dataclass(frozen=True)
class Api:
    """What a server must be sent, beyond a prompt."""

    endpoint: str = "/v1/completions"
    fields: Mapping[str, object] = field(default_factory=dict, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def body(self, prompt: str, tokens: int, seed: int) -> dict[str, object]:
        asked: dict[str, object] = {"prompt": prompt}
        if self.endpoint.endswith("/chat/completions"):
            asked = {"messages": [{"role": "user", "content": prompt}]}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return {"seed": seed, **self.fields, **asked, **streamed, "max_tokens": tokens}


@dataclass
class Completion:
    """One streamed answer. The counts are the server's, and the times are from our request."""

    prompt_tokens: int = 0
    tokens: int = 0
    pieces: int = 0  # the events that had text
    first_s: float = 0  # until the first piece, or the end if there was none
    last_s: float = 0
    finish_reason: str | None = None

    def add(self, event: Any, elapsed_s: float) -> None:
        if usage := event.get("usage"):
            self.prompt_tokens = int(usage["prompt_tokens"])
            self.tokens = int(usage.get("completion_tokens") or 0)
        for choice in event.get("choices") or ():
            part = choice.get("delta") or choice
            has_text = any(part.get(name) for name in _TEXT_FIELDS)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if has_text or choice.get("finish_reason"):
                self.last_s = elapsed_s
                self.first_s = self.first_s if self.pieces else elapsed_s
                self.pieces += has_text

    @property
    def is_whole(self) -> bool:
        return bool(self.finish_reason and self.prompt_tokens)

    @property
    def later_tokens(self) -> float:
        """Those after the first piece. A server may send several tokens in each."""
        return self.tokens * (self.pieces - 1) / self.pieces if self.pieces else 0


@dataclass(frozen=True)
class Connection:
    child: Child
    listener: psutil.Process  # the one of the child's processes that holds the address
    family: socket.AddressFamily
    address: str | tuple[str, int]
    api: Api

    @contextmanager
    def _response(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        if self.listener.status() == psutil.STATUS_ZOMBIE:  # so its port may now be another's
            raise psutil.NoSuchProcess(self.listener.pid)
        port = None if isinstance(self.address, str) else self.address[1]
        with closing(http.client.HTTPConnection("localhost", port)) as connection:
            connection.sock = socket.socket(self.family)
            connection.sock.connect(self.address)
            method, data = ("POST", json.dumps(body).encode()) if body else ("GET", None)
            headers = {"Content-Type": "application/json", **self.api.headers}
            connection.request(method, path, data, headers)
            with connection.getresponse() as response:
                yield response

    def _quoting(
        self, what: str, content: bytes, kind: type[QuotingError] = QuotingError
    ) -> QuotingError:
        quote = last_words(content.decode(errors="replace"), secrets=self.child.secrets)
        return kind(f"{self.child.name} {what}", quote)

    @contextmanager
    def _accepted(self, path: str, body: object) -> Iterator[http.client.HTTPResponse]:
        try:
            with self._response(path, body) as response:
                if response.status != http.HTTPStatus.OK:
                    kind = RefusedError if response.status in _CLIENT_ERRORS else QuotingError
                    content = response.read(_MOST_BYTES)
                    raise self._quoting(f"answered {response.status}", content, kind)
                yield response
        except (http.client.IncompleteRead, OSError, psutil.Error) as error:
            raise self.child.failure() from error
        except http.client.HTTPException as error:
            raise self._quoting("does not answer in HTTP", str(error).encode()) from None

    def status(self, path: str) -> int | None:
        """None if there was no answer."""
        try:
            with self._response(path) as response:
                return response.status
        except (OSError, http.client.HTTPException, psutil.Error):
            return None

    def post(self, path: str, **body: object) -> Any:
        with self._accepted(path, body) as response:
            content = response.read(_MOST_BYTES)
        try:
            return json.loads(content.decode(errors="replace"))
        except ValueError:
            raise self._quoting(f"answered {path} with no JSON", content) from None

    def _add(self, completion: Completion, data: bytes, elapsed_s: float) -> None:
        try:
            event = json.loads(data.decode(errors="replace"))
            if event.get("error"):
                raise self._quoting("streamed an error", data)
            completion.add(event, elapsed_s)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            raise self._quoting("streamed an event that is no completion", data) from None

    def complete(self, prompt: str, tokens: int, seed: int = 0) -> Completion:
        body, completion, other = self.api.body(prompt, tokens, seed), Completion(), b""
        started = time.perf_counter()
        with self._accepted(self.api.endpoint, body) as response:
            # ik_llama.cpp never ends a stream whose first event is also its last.
            while not completion.is_whole and (line := response.readline(_MOST_BYTES)):
                name, _, data = line.partition(b":")
                if name != b"data":
                    other = line.strip() or other
                elif data.strip() == b"[DONE]":
                    break
                else:
                    self._add(completion, data, time.perf_counter() - started)
        if not completion.finish_reason:
            if other and not completion.pieces:
                raise self._quoting("answered with no stream of completions", other)
            raise self.child.failure()
        if completion.prompt_tokens <= 0:
            raise RunError(f"{self.child.name} streams no `usage`, so its tokens cannot be counted")
        if not 0 <= completion.tokens <= tokens + 1:  # some count the end of the text too
            raise RunError(
                f"{self.child.name} counts {completion.tokens} tokens, for {tokens} asked"
            )
        return completion
