"""Starts a llama-server on a private socket, and times it on real text. This runs in a worker."""

import http.client
import json
import math
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pinfer_tune.plugins.llama_cpp.dialect import VARIABLES

from pinfer_tune.results.launch import Launch
from pinfer_tune.system.errors import RunError, WrongAnswerError
from pinfer_tune.targets.external.watching import Bounds, Child, QuotingError, last_words, watched

_LIKELIEST, _POLL_S, _LONGEST_SOCKET_FOLDER = 1000, 0.02, 70
_TINY = 1e-9
# A reply fails if its text is not whole UTF-8. A grammar does not touch the listed probabilities.
_ASCII = r"root ::= [\t-~] root"  # it never ends, so neither can the reply

Distribution = Mapping[int, float]  # the likeliest tokens' probabilities


class _Client:
    def __init__(self, child: Child, address: str) -> None:
        self.child, self._address = child, address

    def _request(self, path: str, body: object = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(self._address)
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def await_model(self) -> None:
        while self.child.process.poll() is None:
            with suppress(OSError, http.client.HTTPException):
                if self._request("/health")[0] == http.HTTPStatus.OK:
                    return
            time.sleep(_POLL_S)
        raise self.child.failure()

    def post(self, path: str, **body: object) -> Any:
        try:
            status, content = self._request(path, body)
        except (OSError, http.client.HTTPException) as error:
            raise self.child.failure() from error
        if status != http.HTTPStatus.OK:
            quote = last_words(content.decode(errors="replace"), secrets=self.child.secrets)
            raise QuotingError(f"llama-server answered {status}", quote)
        return json.loads(content.decode(errors="replace"))

    def tokens(self, text: str, count: int) -> list[int]:
        first, *rest = self.post("/tokenize", content=text, add_special=True)["tokens"]
        return [first, *islice(cycle(rest or [first]), count - 1)]

    def complete(self, prompt: list[int], count: int, **options: object) -> Any:
        return self.post("/completion", prompt=prompt, n_predict=count, seed=0, **options)

    def next_token(self, prompt: list[int]) -> tuple[Distribution, float]:
        """With the seconds that the prompt took."""
        found = self.complete(prompt, 1, n_probs=_LIKELIEST, grammar=_ASCII)
        listed = found["completion_probabilities"][0]["top_logprobs"]
        if any(one["logprob"] is None for one in listed):
            raise WrongAnswerError("its probabilities are not finite")
        likeliest = {one["id"]: math.exp(one["logprob"]) for one in listed}
        return likeliest, found["timings"]["prompt_ms"] / 1000


@contextmanager
def private_socket() -> Iterator[str]:
    """An address for a server, in a new folder that only this user can enter."""
    too_long = len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_SOCKET_FOLDER
    with TemporaryDirectory(dir="/tmp" if too_long else None) as folder:
        yield str(Path(folder, "server.sock"))


@contextmanager
def _serving(launch: Launch, bounds: Bounds) -> Iterator[_Client]:
    bounds = replace(bounds, hidden=VARIABLES)
    with (
        private_socket() as address,
        watched(Launch((*launch.command, "--host", address)), bounds) as child,
    ):
        client = _Client(child, address)
        client.await_model()
        yield client


@dataclass(frozen=True)
class Timing:
    tokens_per_s: float
    prompt_s: float
    peak_rss_bytes: int
    likeliest: Distribution  # after the prompt


def time_server(launch: Launch, bounds: Bounds, text: str, prompt: int, tokens: int) -> Timing:
    """It samples as it would for a user, since a greedy model repeats itself and its experts."""
    with _serving(launch, bounds) as client:
        ids = client.tokens(text, prompt)
        likeliest, prompt_s = client.next_token(ids)
        try:
            found = client.complete(ids, tokens, ignore_eos=True)
        except RunError:
            found = client.complete(ids, tokens, grammar=_ASCII)
    if (timed := found["timings"]["predicted_n"]) < tokens:
        raise RunError(f"llama-server stopped after {timed} of the {tokens} tokens to be timed")
    speed = found["timings"]["predicted_per_second"]
    return Timing(speed, prompt_s, client.child.peak_rss_bytes, likeliest)


def distributions(
    launch: Launch, bounds: Bounds, text: str, prompt: int, tokens: int
) -> list[Distribution]:
    """At each of some tokens after a prompt."""
    with _serving(launch, bounds) as client:
        ids = client.tokens(text, prompt + tokens)
        return [client.next_token(ids[: prompt + done])[0] for done in range(tokens)]


def divergence(expected: Distribution, found: Distribution) -> float:
    """KL, with all the tokens that are not in both as one. So it is a lower bound."""
    pairs = [(expected[token], found[token]) for token in expected.keys() & found.keys()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(sum(p * math.log(p / max(q, _TINY)) for p, q in pairs if p > _TINY), 0)


def distance(expected: Distribution, found: Distribution) -> float:
    """The share of the probability that has moved, among the likeliest tokens."""
    return sum(abs(expected.get(t, 0) - found.get(t, 0)) for t in {*expected, *found}) / 2
