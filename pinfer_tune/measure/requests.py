"""Times an engine on a workload: its clients' prompts, and then their answers together.

The prompts are read in the server's slices. The answers are the text that follows them, so that
every config does the same work.
"""

import math
import time
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.knobs import USUAL_PARALLEL, Params
from pinfer_tune.engine.sequence import History, Sequence
from pinfer_tune.engine.workspace import HEAD_TOKENS
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.speed import DecodeMeter, RequestSplit, Timed, TimedPrompt, sample_of
from pinfer_tune.measure.timeline import Timeline
from pinfer_tune.measure.workload import Workload
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.repair import call_worker
from pinfer_tune.store.store import Store
from pinfer_tune.system import native, pauses
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.memo import digest
from pinfer_tune.system.units import round_up

_WARMING_TOKENS = 32  # a server's cache is filled by the requests before


@dataclass(frozen=True)
class Requests:
    """One request from each client of a workload."""

    workload: Workload
    text: tuple[int, ...]  # it is repeated where it is too short
    most_steps: int  # of an answer; the rest is taken to come at the speed of the later ones
    spare_bytes: int = 0  # that the budget has beyond the plan, for more clients
    shared: tuple[int, ...] = ()  # another text for the start that the prompts share
    # A private folder in which the state after the shared start is kept for later runs.
    kept_in: Path | None = None

    def tokens(self, first: int, count: int) -> list[int]:
        return [self.text[index % len(self.text)] for index in range(first, first + count)]

    @property
    def steps(self) -> int:
        """The first token of an answer comes with its prompt."""
        return max(min(self.workload.answer_tokens - 1, self.most_steps), 1)


def most_clients(params: Params, workload: Workload) -> int:
    """That a config runs together, if its memory holds them."""
    return min(params.parallel or USUAL_PARALLEL, workload.concurrency)


def clients_at_once(engine: Engine, requests: Requests) -> int:
    """As many as `serve` would run: the others wait for their turn."""
    lending, workload = engine.lending, requests.workload
    fitting = lending.most_sequences(workload.total_tokens, requests.spare_bytes)
    wanted = most_clients(engine.ffn.params, workload)
    return max(min(wanted, fitting, engine.chunk_size), 1)


class Clients:
    """The sequences of the requests that run together, each at its own place in the text."""

    def __init__(self, engine: Engine, requests: Requests) -> None:
        self._engine, self._requests = engine, requests
        self.count = clients_at_once(engine, requests)
        engine.set_aside(-requests.spare_bytes)
        engine.prefill(requests.tokens(-_WARMING_TOKENS, min(_WARMING_TOKENS, engine.context)))
        engine.sequence.reset()
        opening = cycle(requests.shared or requests.text)
        shared = list(islice(opening, requests.workload.shared_tokens))
        self._read_shared(shared)
        self._prompts: dict[Sequence, list[int]] = {}
        self._places: dict[Sequence, int] = {}  # of each answer's next token, in the text
        new_tokens = requests.workload.new_tokens
        for client in range(self.count):
            sequence = engine.new_sequence() if client else engine.sequence
            if client and shared:
                engine.make_room(len(shared) + 1, sequence)
                sequence.copy_prefix(engine.sequence, shared)
            first = len(shared) + client * len(requests.text) // self.count
            self._prompts[sequence] = shared + requests.tokens(first, new_tokens)
            self._places[sequence] = first + new_tokens
        shape = engine.store.architecture.transformer
        assert shape
        rows = min(self.count, HEAD_TOKENS)
        self._logits = native.allocate(np.float32, rows, round_up(shape.vocab, PANEL))

    def _read_shared(self, shared: list[int]) -> None:
        engine, sequence, folder = self._engine, self._engine.sequence, self._requests.kept_in
        path = folder / digest(engine.ffn.params.state_layout) if folder and shared else None
        if path and path.exists():
            engine.make_room(len(shared))
            sequence.restore(History(shared, len(shared), 0, 0, len(shared)))
            with path.open("rb", buffering=0) as file:
                for view in sequence.contents(to_fill=True):
                    file.readinto(view.data)
            return
        engine.prefill(shared)
        if path:
            with atomic_file(path) as kept:
                kept.writelines(view.data for view in sequence.contents())

    def read_prompts(self, answer: list[Floats]) -> list[float]:
        """Gives the seconds until each client's first token."""
        engine, started, waits_s = self._engine, time.perf_counter(), list[float]()
        while unread := [s for s, prompt in self._prompts.items() if s.position < len(prompt)]:
            for sequence in unread:
                rest = self._prompts[sequence][sequence.position :]
                size = engine.slice_size(len(rest), sequence, alone=self.count == 1)
                engine.prefill(rest[:size], sequence)
                if size == len(rest):
                    sample = sample_of(engine.output())
                    answer += [sample] if sequence is engine.sequence else []
                    waits_s.append(time.perf_counter() - started)
        return waits_s

    def step(self) -> Floats:
        """Decodes a token for each client, and gives a sample of the first one's output."""
        tokens = {s: self._requests.tokens(place, 1)[0] for s, place in self._places.items()}
        self._places = {sequence: place + 1 for sequence, place in self._places.items()}
        self._engine.decode_together(tokens)
        first, *_ = map(sample_of, self._engine.all_logits(self._logits))
        return first

    def restart_if_answered(self) -> None:
        """Goes back to the end of the prompts, and on through the text."""
        if self._engine.sequence.position >= self._requests.workload.total_tokens:
            for sequence, prompt in self._prompts.items():
                sequence.keep_prefix_of(prompt)
            self.read_prompts([])  # what a recurrent state could not go back to


def time_requests_here(spec: EngineSpec, requests: Requests) -> Timed:
    """Call this in a worker, whose peak memory is then that of a deployed process."""
    held, answer = load_as_deployed(Store.open(spec.store).tokenizer), list[Floats]()
    engine, workload = open_engine(spec), requests.workload
    clients, before = Clients(engine, requests), engine.counters()
    with Timeline(engine, spec.backend) as timeline:
        waits_s = clients.read_prompts(answer)
    read_bytes = (engine.counters() - before).read_bytes

    with DecodeMeter(engine, spec.backend, clients.count) as meter:
        times = [time.perf_counter()]
        for _ in range(requests.steps):
            answer.append(clients.step())
            times.append(time.perf_counter())
    steps_s = [float(seconds) for seconds in np.diff(times)]
    untimed_steps = max(workload.answer_tokens - 1 - len(steps_s), 0)
    round_s = waits_s[-1] + sum(steps_s) + untimed_steps * fmean(steps_s[len(steps_s) // 4 :])
    # A client that sends a request as soon as it has an answer waits for all the others.
    latency_s = round_s * workload.concurrency / clients.count

    if clients.count == 1:
        engine.make_room(engine.context)  # so the peak is that of a full context
    prompt = TimedPrompt(
        tokens=workload.new_tokens,
        tokens_per_s=clients.count * workload.new_tokens / waits_s[-1],
        first_token_s=latency_s - round_s + fmean(waits_s),
        read_bytes=read_bytes,
    )
    waiting = timeline.split(waits_s[-1]).storage_wait
    timed = meter.timed(
        steps_s,
        prompt,
        answer,
        request_latency_s=latency_s,
        total_tokens_per_s=clients.count * workload.answer_tokens / round_s,
        request_split=RequestSplit(clients.count, waits_s[-1] / round_s, waiting),
    )
    del held
    return timed


def time_requests(spec: EngineSpec, requests: Requests, timeout_s: float = math.inf) -> Timed:
    job = partial(time_requests_here, spec, requests)
    return pauses.unpaused(partial(call_worker, job, timeout_s))
