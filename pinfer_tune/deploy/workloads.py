"""From --workload to a workload in the model's own tokens, and the context that it needs."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pinfer_tune.deploy.options import DEFAULT_CONTEXT, SearchOptions, Setup
from pinfer_tune.deploy.precisions import describe_shapes
from pinfer_tune.deploy.request_log import CountTokens, Request, read_requests, workload_of
from pinfer_tune.engine.knobs import USUAL_PARALLEL
from pinfer_tune.hooks import registry
from pinfer_tune.measure.speed import LEAST_TOKENS_FOR_P99
from pinfer_tune.measure.workload import PRESETS, Workload
from pinfer_tune.model.attention import KV_SPAN
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.results.objective import WORKLOAD_OBJECTIVES
from pinfer_tune.results.tuned import MAX_CONTEXT
from pinfer_tune.system import worker
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import round_up

Source = Workload | list[Request]  # a preset, or what a file holds

_USUAL_PRESET = "chat"
_BYTES_PER_TOKEN = 4  # without a tokenizer
_PIECE_CHARACTERS = 1 << 14  # tokenising takes hundreds of bytes for each


def _token_counter(description: Description | None, reporter: Reporter) -> CountTokens:
    shape = description and description.architecture.transformer
    if not (description and shape and description.tokenizer):
        reporter.note(f"Without the model's tokenizer, {_BYTES_PER_TOKEN} bytes count as a token.")
        return lambda text: math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)
    tokenizer = Tokenizer(description.tokenizer, description.text, shape.vocab)
    return lambda text: sum(
        len(tokenizer.encode(text[start : start + _PIECE_CHARACTERS], special=False))
        for start in range(0, len(text), _PIECE_CHARACTERS)
    )


def _in_context(workload: Workload, context: int, reporter: Reporter) -> Workload:
    if workload.name in PRESETS:
        if workload.total_tokens > context:
            reporter.note(f"The workload is shortened to fit the context of {context}.")
        return workload.scaled_to(context)
    if workload.total_tokens > context:
        raise InputError(
            f"the workload has {workload}, which do not fit the context of {context}; "
            f"its longest request needs --context {workload.longest_tokens}"
        )
    if workload.longest_tokens > context:
        reporter.note(
            f"Warning: the workload's longest request has {workload.longest_tokens} tokens, "
            f"more than the context of {context}."
        )
    return workload


def open_workload(name: str) -> Source:
    """Call it in the user's own process, since the file may be a pipe."""
    if preset := PRESETS.get(name.strip().lower()):
        return preset
    if not (name and os.path.exists(user_path(name))):  # noqa: PTH110 (for long names)
        raise InputError(f"the workload {name!r} is no file, and none of {', '.join(PRESETS)}")
    return read_requests(user_path(name))


def workload_for(
    source: Source, description: Description | None, context: int | None, reporter: Reporter
) -> tuple[Workload, int]:
    """Also gives the context: the user's, or else the usual one, unless a request needs more."""
    most = MAX_CONTEXT
    if description:
        if not (shape := description.architecture.transformer):
            raise InputError("a replay has FFN layers only, so it has no requests to tune for")
        most = min(shape.trained_context, shape.context_limit or shape.trained_context)
    if not isinstance(source, Workload):
        source = workload_of(source, _token_counter(description, reporter))
    context = context or min(max(round_up(source.longest_tokens, KV_SPAN), DEFAULT_CONTEXT), most)
    return _in_context(source, context, reporter), context


def _choose(
    source: Source, model: str, context: int | None, reporter: Reporter, *, is_ours: bool
) -> tuple[Workload, int]:
    description = None
    if is_ours:
        description = describe_shapes(registry.resolve(model, Reporter()))
    elif os.path.exists(user_path(model)):  # noqa: PTH110
        with suppress(InputError):
            description = describe_shapes(model)
    return workload_for(source, description, context, reporter)


def choose_workload(
    name: str, model: str, context: int | None, reporter: Reporter, *, is_ours: bool = True
) -> tuple[Workload, int]:
    """As `workload_for`, in a worker. Unless it `is_ours` to run, the model may be any name."""
    source = open_workload(name)
    return worker.call(partial(_choose, source, model, context, reporter, is_ours=is_ours))


def with_workload(
    name: str | None,
    model: str,
    setup: Setup,
    options: SearchOptions,
    reporter: Reporter,
    *,
    is_ours: bool = True,
) -> tuple[Setup, SearchOptions]:
    """Adds the workload that the user named, or that the objective needs, and its context."""
    objective = options.objective.name
    if name is None and objective not in WORKLOAD_OBJECTIVES:
        return setup, options
    name = _USUAL_PRESET if name is None else name
    workload, context = choose_workload(name, model, setup.context, reporter, is_ours=is_ours)
    if objective == "p99" and workload.answer_tokens <= LEAST_TOKENS_FOR_P99:
        raise InputError(
            f"a p99 needs answers of over {LEAST_TOKENS_FOR_P99} tokens, "
            f"and the workload has {workload}"
        )
    if objective == "throughput" and workload.concurrency == 1:
        workload = replace(workload, concurrency=USUAL_PARALLEL)
    reporter.note(f"The workload has {workload}.")
    return replace(setup, context=context), replace(options, workload=workload)
