"""`tune`, `load` and `compare`, which do what `run`, `generate` and `gate` do, and `capture`."""

import os
import signal
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pinfer_tune.deploy.load import Deployment, deployment, device_warning
from pinfer_tune.deploy.options import SearchOptions, Setup
from pinfer_tune.deploy.prepare import BUILTIN, search_time_s, time_is_fixed
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.generation import continuation
from pinfer_tune.engine.sampler import Sampler
from pinfer_tune.gate.result import Comparison
from pinfer_tune.gate.thresholds import DEFAULT_THRESHOLD, DEFAULT_TIME_S, Thresholds
from pinfer_tune.model.chat.conversation import Conversation
from pinfer_tune.model.prompts import NoRoomError, Prompt
from pinfer_tune.model.sampling import GREEDY
from pinfer_tune.results.objective import Objective, ObjectiveName, usual_objective
from pinfer_tune.results.tuned import Tuned
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.native import lib
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import KIB

__all__ = [
    "Comparison", "InputError", "Model", "RunError", "Setup", "Token", "Tuned", "capture",
    "compare", "load", "tune",
]  # fmt: skip

DEFAULT_MAX_TOKENS = 128
_SAVING_S = 60  # after Ctrl-C, a search still writes its best config and its report

Messages = Sequence[Mapping[str, Any]]  # as in OpenAI's chat API
FinishReason = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty for most control tokens, and while a character is incomplete
    # On the last token: it is a stop token, or the last of `max_tokens`, or the context is full.
    finish_reason: FinishReason | None = None


def _conversation(messages: Messages) -> Conversation:
    from pinfer_tune.model.chat.messages import Chat, with_tool_names

    given = list(messages) if isinstance(messages, Sequence) else messages
    checked = Chat.of({"messages": given}).messages
    return Conversation(with_tool_names([message.for_template() for message in checked]))


class Model:
    """Made by `load`. It runs one generation at a time, and takes its memory at the first."""

    def __init__(self, deployed: Deployment, lent_bytes: int = 0) -> None:
        """`lent_bytes` of the reserved memory are for reading prompts."""
        prepared, self._spec = deployed.prepared, deployed.spec
        self.tokenizer, self.context = prepared.store.load_tokenizer(), deployed.spec.context
        self.tokenizer.disable_word_cache()
        planned_bytes = prepared.fitter().plan(self._spec.params).total_bytes
        # What the budget leaves for reading a prompt. The plan has a KiB a position for that.
        self._bytes_beside_engine = (
            prepared.memory_bytes - planned_bytes + KIB * self.context + lent_bytes
        )
        self._bytes_without_engine = prepared.memory_bytes - prepared.process_bytes
        self._engine: Engine | None = None
        self._new_tokens: Generator[int, None, None] | None = None

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        recommended_sampling: bool = False,
        seed: int | None = None,
        chat: bool = False,
    ) -> Iterator[Token]:
        """New tokens, until a stop token (which is included), `max_tokens` or a full context.

        Sampling is greedy, or with `recommended_sampling` as the model's files advise. The
        arguments from `temperature` on each replace one setting of that. Of a list of messages,
        the start that the last generation also had is not read again.
        """
        usual = self.tokenizer.config.sampling if recommended_sampling else GREEDY
        sampling = usual.changed(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        sampler = Sampler(sampling.changed(repetition_penalty=repetition_penalty), seed)
        if max_tokens < 1:
            raise InputError(f"max_tokens must be 1 or more, not {max_tokens}")
        ids, stops = self.tokenize(prompt, chat=chat), self.tokenizer.config.stop_tokens
        lib.pt_os_trim()  # what reading the prompt took is the engine's now
        self._engine = self._engine or open_engine(self._spec)
        self._end_generation()
        are_messages = not isinstance(prompt, str)
        self._new_tokens = continuation(
            self._engine, ids, sampler, max_tokens, stops, reuse=are_messages
        )
        return self._stream(self._new_tokens, ids, max_tokens, chat=chat or are_messages)

    def tokenize(self, prompt: str | Messages, *, chat: bool = False) -> list[int]:
        """The ids that `generate` would read."""
        return self._encode(
            Prompt(prompt, chat) if isinstance(prompt, str) else _conversation(prompt)
        )

    def _encode(self, prompt: Prompt | Conversation) -> list[int]:
        context = self.context
        if self._engine:
            try:
                return self.tokenizer.encode_prompt(prompt, context, self._bytes_beside_engine)
            except NoRoomError:
                self._end_generation()
                self._engine = None
        return self.tokenizer.encode_prompt(prompt, context, self._bytes_without_engine)

    def _end_generation(self) -> None:
        if self._new_tokens:
            self._new_tokens.close()  # an iterator that the caller keeps must not hold the engine
        self._new_tokens = None

    def _stream(
        self, new: Iterator[int], prompt: list[int], max_tokens: int, *, chat: bool
    ) -> Iterator[Token]:
        text_of = self.tokenizer.streamer([] if chat else prompt)
        for count, token in enumerate(new, start=1):
            reason: FinishReason | None = None
            if token in self.tokenizer.config.stop_tokens:
                reason = "stop"
            elif count == max_tokens:
                reason = "length"
            elif len(prompt) + count > self._spec.context:  # the last token needs no place
                reason = "context"
            yield Token(token, text_of(token), reason)
            if reason:
                return
        if new is not self._new_tokens:
            raise RuntimeError("a later generation has taken over this model's context")


def load(
    model: str | os.PathLike[str], setup: Setup | None = None, *, progress: bool = False
) -> Model:
    """Opens a tuned config (tuned.json or its folder), or a model with the default config."""
    deployed = deployment(os.fspath(model), setup or Setup(), Reporter(progress))
    if not progress and deployed.tuned and (warning := device_warning(deployed.tuned.device)):
        warnings.warn(warning, stacklevel=2)
    return Model(deployed)


def tune(
    model: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    setup: Setup | None = None,
    *,
    out: str | os.PathLike[str] = "tuned",
    time_s: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    objective: ObjectiveName | None = None,
    min_speed: float | None = None,
    workload: str | os.PathLike[str] | None = None,
    choose_quant: bool = False,
    max_source_kl: float | None = None,
    storage: str | None = None,
    progress: bool = False,
) -> Tuned:
    """Searches for the best config inside the budget, confirms it, and writes it to `out`.

    The same call resumes a search that was cut off. `storage` is the URL of a shared database.
    `choose_quant` is the command line's --quant auto.
    """
    given = [model] if isinstance(model, str | os.PathLike) else list(model or ())
    names = [os.fspath(one) for one in given] or [BUILTIN]
    options = SearchOptions(
        Path(out),
        search_time_s(names[0], time_s),
        Objective(objective or usual_objective(workload), min_speed),
        trials,
        seed,
        storage,
        time_is_fixed=time_is_fixed(names[0], time_s),
        chooses_quant=choose_quant,
        max_source_kl=max_source_kl,
    )
    requests = None if workload is None else os.fspath(workload)
    job = partial(_search, names, requests, setup or Setup(), options, Reporter(progress))
    # In a worker, since the search's libraries take tens of MiB that Python never gives back.
    outcome = call_worker(job, clean_up_s=_SAVING_S)
    if isinstance(outcome, OSError):
        raise outcome
    assert isinstance(outcome, Tuned)
    return outcome


def _search(
    models: list[str],
    workload: str | None,
    setup: Setup,
    options: SearchOptions,
    reporter: Reporter,
) -> object:
    from pinfer_tune.deploy.workloads import with_workload
    from pinfer_tune.report.writing import render_report
    from pinfer_tune.search.driver import run_search
    from pinfer_tune.targets.engine.tuning import engine_search, precisions_to_try

    # This is how a worker hears that its caller was interrupted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        choices = precisions_to_try(models, setup, options, reporter)
        model = choices[-1].model if choices else models[0]
        setup, options = with_workload(workload, model, setup, options, reporter)
        subject, build = engine_search(model, choices, setup, options, reporter)
        return run_search(subject, build, options, render_report, reporter)
    except OSError as error:  # the worker would turn it into a RunError
        return error
    except KeyboardInterrupt:
        sys.exit(130)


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
    from pinfer_tune.gate.live import RunSettings

    limits = Thresholds(threshold, dict(thresholds or {}), timings=not counters_only)
    specs = [metrics] if isinstance(metrics, str) else metrics
    options = comparing.Options(build, suite, serial, specs, drift)
    settings = RunSettings(limits, time_s, Reporter(progress))
    before, after = (
        [os.fspath(one) for one in ([side] if isinstance(side, str | os.PathLike) else side)]
        for side in (baseline, candidate)
    )
    return comparing.compare(before, after, options, settings)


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
