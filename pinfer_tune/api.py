"""`tune`, `load` and `compare`, which do what `run`, `generate` and `gate` do, and `capture`."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.generation import Sampler, continuation
from pinfer_tune.errors import InputError, RunError
from pinfer_tune.gate.result import Comparison
from pinfer_tune.gate.thresholds import DEFAULT_THRESHOLD, DEFAULT_TIME_S, Thresholds
from pinfer_tune.model.store import Store
from pinfer_tune.model.tokenizer import Prompt, Tokenizer
from pinfer_tune.progress import Reporter
from pinfer_tune.search.objective import Objective, ObjectiveName
from pinfer_tune.tuning.deploy import deployment, device_warning
from pinfer_tune.tuning.prepare import BUILTIN
from pinfer_tune.tuning.request import Request
from pinfer_tune.tuning.setup import Setup
from pinfer_tune.tuning.tuned import Tuned

__all__ = [
    "Comparison", "InputError", "Model", "RunError", "Setup", "Token", "Tuned", "capture",
    "compare", "load", "tune",
]  # fmt: skip

DEFAULT_MAX_TOKENS = 128


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty for a special token, and while a character is incomplete


class Model:
    """Made by `load`. It runs one generation at a time, and takes its memory at the first."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._tokenizer = Tokenizer.of(Store.open(spec.store))
        self._engine: Engine | None = None
        self._generations = 0

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        chat: bool = False,
    ) -> Iterator[Token]:
        """New tokens, until a stop token (which is included), `max_tokens` or a full context."""
        sampler = Sampler(temperature, top_p, seed)
        if max_tokens < 1:
            raise InputError(f"max_tokens must be 1 or more, not {max_tokens}")
        ids = self._tokenizer.encode_prompt(Prompt(prompt, chat), self._spec.context)
        self._engine = self._engine or open_engine(self._spec)
        self._generations += 1
        new = continuation(
            self._engine, ids, sampler, max_tokens, self._tokenizer.config.stop_tokens
        )
        return self._stream(new, [] if chat else ids, self._generations)

    def _stream(self, new: Iterator[int], before: list[int], generation: int) -> Iterator[Token]:
        text_of = self._tokenizer.streamer(before)
        while generation == self._generations:
            if (token := next(new, None)) is None:
                return
            yield Token(token, text_of(token))
        raise RuntimeError("a later generation has taken over this model's context")


def load(
    model: str | os.PathLike[str], setup: Setup | None = None, *, progress: bool = False
) -> Model:
    """Opens a tuned config (tuned.json or its folder), or a model with the default config."""
    deployed = deployment(os.fspath(model), setup or Setup(), Reporter(progress))
    if not progress and deployed.tuned and (warning := device_warning(deployed.tuned.device)):
        warnings.warn(warning, stacklevel=2)
    return Model(deployed.spec)


def tune(
    model: str | os.PathLike[str] | None = None,
    setup: Setup | None = None,
    *,
    out: str | os.PathLike[str] = "tuned",
    time_s: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    objective: ObjectiveName = "speed",
    min_speed: float | None = None,
    storage: str | None = None,
    progress: bool = False,
) -> Tuned:
    """Searches for the best config inside the budget, confirms it, and writes it to `out`.

    The same call resumes a search that was cut off. `storage` is the URL of a shared database.
    """
    started, name = time.monotonic(), BUILTIN if model is None else os.fspath(model)
    request = Request(
        name, Path(out), Objective(objective, min_speed), time_s, trials, seed, storage
    )
    from pinfer_tune.tuning.run import run  # Optuna stays out of a deployed process

    return run(request, setup or Setup(), Reporter(progress), started)


def compare(
    baseline: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    candidate: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    threshold: float = DEFAULT_THRESHOLD,
    thresholds: Mapping[str, float | None] | None = None,
    time_s: float = DEFAULT_TIME_S,
    counters_only: bool = False,
    build: str | None = None,
    suite: str | None = None,
    serial: bool = False,
    metrics: Sequence[str] = (),
    drift: float | None = None,
    progress: bool = False,
) -> Comparison:
    """Compares two tuned configs, `git:` revisions, `cmd:` commands or saved results.

    Saved timings need several runs a side: a folder, a pattern with *, or a list of files.
    Thresholds and `drift` are shares: 0.05 is 5%. In `thresholds`, None leaves a name out.
    """
    from pinfer_tune.gate import comparing
    from pinfer_tune.gate.live import Terms

    limits = Thresholds(threshold, dict(thresholds or {}), timings=not counters_only)
    specs = [metrics] if isinstance(metrics, str) else metrics
    options = comparing.Options(build, suite, serial, specs, drift)
    terms = Terms(limits, time_s, Reporter(progress))
    before, after = (
        [os.fspath(one) for one in ([side] if isinstance(side, str | os.PathLike) else side)]
        for side in (baseline, candidate)
    )
    return comparing.compare(before, after, options, terms)


def capture(
    model: Any,
    batches: Iterable[Mapping[str, Any]],
    out: str | os.PathLike[str],
    *,
    max_tokens: int = 3072,
) -> None:
    """Writes a transformers model's FFN layers and their inputs to a folder that `tune` takes.

    Each batch is the arguments of one call, such as `tokenizer(text, return_tensors="pt")`.
    """
    try:
        from pinfer_tune.model.capture import capture
    except ImportError as error:
        raise InputError(f"capture needs pinfer-tune's capture extra ({error})") from error
    capture(model, batches, Path(out), max_tokens)
