"""Times a llama-server, and asks it for its probabilities. This runs in a worker."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

from pinfer_tune.plugins.llama_cpp.dialect import VARIABLES

from pinfer_tune.results.launch import Launch
from pinfer_tune.system.errors import RunError, WrongAnswerError
from pinfer_tune.targets.external.connection import Api, Connection
from pinfer_tune.targets.external.driver import Plan, Timing, drive
from pinfer_tune.targets.external.server import SOCKET, Server, serving
from pinfer_tune.targets.external.watching import Bounds

_LIKELIEST = 1000
_TINY = 1e-9
# A reply fails if its text is not whole UTF-8. A grammar does not touch the listed probabilities.
_ASCII = r"root ::= [\t-~] root"  # it never ends, so neither can the reply

Distribution = Mapping[int, float]  # the likeliest tokens' probabilities


def _serving(launch: Launch, bounds: Bounds) -> AbstractContextManager[Connection]:
    server = Server(Launch((*launch.command, "--host", SOCKET)), Api(fields={"ignore_eos": True}))
    return serving(server, replace(bounds, hidden=VARIABLES))


def _tokenize(connection: Connection, text: str) -> list[int]:
    return list(connection.post("/tokenize", content=text, add_special=True)["tokens"])


def _tokens(connection: Connection, text: str, count: int) -> list[int]:
    first, *rest = _tokenize(connection, text)
    return [first, *islice(cycle(rest or [first]), count - 1)]


def _next_token(connection: Connection, prompt: list[int]) -> Distribution:
    found = connection.post(
        "/completion", prompt=prompt, n_predict=1, seed=0, n_probs=_LIKELIEST, grammar=_ASCII
    )
    listed = found["completion_probabilities"][0]["top_logprobs"]
    if any(one["logprob"] is None for one in listed):
        raise WrongAnswerError("its probabilities are not finite")
    return {one["id"]: math.exp(one["logprob"]) for one in listed}


def _count(connection: Connection, text: str) -> int:
    return len(_tokenize(connection, text))


def time_server(
    launch: Launch, bounds: Bounds, plan: Plan, checked_tokens: int
) -> tuple[Timing, int, Distribution]:
    """With its peak memory, and the likeliest tokens after the text's first `checked_tokens`.

    It samples as it would for a user, since a greedy model repeats itself and its experts.
    """
    with _serving(launch, bounds) as connection:
        timing = None
        likeliest = _next_token(connection, _tokens(connection, plan.text, checked_tokens))
        try:
            timing = drive(connection, plan, partial(_count, connection))
        except RunError:
            if connection.child.process.poll() is not None:
                raise
    if timing is None:
        # On a fresh server, since the other clients kept the first one busy until it was stopped.
        with _serving(launch, bounds) as connection:
            _next_token(connection, _tokens(connection, plan.text, checked_tokens))  # to warm up
            in_ascii = replace(connection, api=Api(fields={"grammar": _ASCII}))
            timing = drive(in_ascii, plan, partial(_count, connection))
    return timing, connection.child.peak_rss_bytes, likeliest


def distributions(
    launch: Launch, bounds: Bounds, text: str, prompt: int, tokens: int
) -> list[Distribution]:
    """At each of some tokens after a prompt."""
    with _serving(launch, bounds) as connection:
        ids = _tokens(connection, text, prompt + tokens)
        return [_next_token(connection, ids[: prompt + done]) for done in range(tokens)]


def divergence(expected: Distribution, found: Distribution) -> float:
    """KL, with all the tokens that are not in both as one. So it is a lower bound."""
    pairs = [(expected[token], found[token]) for token in expected.keys() & found.keys()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(sum(p * math.log(p / max(q, _TINY)) for p, q in pairs if p > _TINY), 0)


def distance(expected: Distribution, found: Distribution) -> float:
    """The share of the probability that has moved, among the likeliest tokens."""
    return sum(abs(expected.get(t, 0) - found.get(t, 0)) for t in {*expected, *found}) / 2
