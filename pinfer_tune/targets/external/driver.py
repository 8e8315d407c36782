"""Sends a workload to an OpenAI-compatible server, and times it by our own clock."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TypeVar

from pinfer_tune.measure.workload import Workload
from pinfer_tune.system.errors import RunError
from pinfer_tune.targets.external.connection import Completion, Connection
from pinfer_tune.targets.external.prompts import CountTokens, Prompts, fresh_mark

T = TypeVar("T")

_WARM_UP_TOKENS = 4
_MOST_EARLY_ENDS = 32  # of one answer
_LEAST_READ = 0.5  # of a prompt's tokens; with fewer, the server has cut it


@dataclass(frozen=True)
class Plan:
    workload: Workload
    text: str
    prompts: Prompts | None = None  # where an earlier run has cut them


@dataclass(frozen=True)
class Timing:
    tokens_per_s: float
    first_token_s: float
    latency_s: float
    total_tokens_per_s: float
    ended_early: bool
    prompts: Prompts


def _answer(connection: Connection, prompt: str, workload: Workload) -> list[Completion]:
    """If the model ends its text early, the rest of the tokens are asked for with another seed."""
    name, wanted = connection.child.name, workload.answer_tokens
    parts: list[Completion] = []
    for seed in range(_MOST_EARLY_ENDS):
        parts.append(part := connection.complete(prompt, wanted, seed))
        if part.prompt_tokens < _LEAST_READ * workload.prompt_tokens:
            read = f"{part.prompt_tokens} of a prompt's {workload.prompt_tokens} tokens"
            raise RunError(f"{name} read only {read}; its context may be too short")
        if part.finish_reason == "length" and part.tokens < wanted:
            done = f"{part.tokens} of the {wanted} tokens to be timed"
            raise RunError(f"{name} stopped after {done}; its context may be too short")
        if (wanted := wanted - part.tokens) <= 0:
            return parts
    raise RunError(
        f"the model ended its text {_MOST_EARLY_ENDS} times within {workload.answer_tokens} "
        f"tokens; have {name} ignore the end, or use another --text"
    )


def _token_s(parts: Sequence[Completion]) -> float:
    """The time from one token to the next. The wait for a part's first one is left out."""
    timed = [part for part in parts if part.later_tokens]
    if not timed:
        raise RunError("its answer came in one piece or without text, so decoding cannot be timed")
    return sum(p.last_s - p.first_s for p in timed) / sum(p.later_tokens for p in timed)


def _latency_s(parts: Sequence[Completion]) -> float:
    """Of an answer in several parts, the later ones count as if the first had gone on."""
    first, *later = parts
    return first.last_s + sum(part.tokens for part in later) * _token_s(parts)


def _at_once(clients: Sequence[Callable[[], T]]) -> list[T]:
    """The first failure is raised at once. The other clients end when the server is stopped."""
    pool = ThreadPoolExecutor(len(clients))
    try:
        return [done.result() for done in as_completed(map(pool.submit, clients))]
    finally:
        pool.shutdown(wait=False)


def drive(connection: Connection, plan: Plan, count: CountTokens | None = None) -> Timing:
    """Without a way to `count` a text's tokens, a request for one token does it."""
    workload, clients = plan.workload, plan.workload.concurrency
    count = count or (lambda text: connection.complete(text, 1).prompt_tokens)
    requests = 1 if clients == 1 else 2 * clients  # so that some arrive while others decode
    prompts = plan.prompts or Prompts.cut(plan.text, workload, requests, count)

    def warm_up() -> None:
        connection.complete(prompts.shared + fresh_mark(), _WARM_UP_TOKENS)

    def client(index: int) -> list[list[Completion]]:
        own = (prompts.shared + fresh_mark() + new for new in prompts.new_parts[index::clients])
        return [_answer(connection, prompt, workload) for prompt in own]

    _at_once([warm_up] * clients)  # from each, since a server may cache the start for each slot
    by_client = _at_once([partial(client, index) for index in range(clients)])
    answers = [answer for own in by_client for answer in own]
    parts = [part for answer in answers for part in answer]
    wall_s = max(sum(map(_latency_s, own)) for own in by_client)  # a client never waits
    return Timing(
        tokens_per_s=1 / _token_s(parts),
        first_token_s=fmean(answer[0].first_s for answer in answers),
        latency_s=fmean(map(_latency_s, answers)),
        total_tokens_per_s=sum(part.tokens for part in parts) / wall_s,
        ended_early=len(parts) > len(answers),
        prompts=prompts,
    )
