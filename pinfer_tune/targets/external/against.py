"""Races our engine against another runtime, in turns, on the same requests."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pinfer_tune.deploy.load import Deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.precisions import describe_shapes, shapes_of
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.measure.paired import Ratio, paired_ratio, rounds
from pinfer_tune.measure.requests import time_requests
from pinfer_tune.measure.speed import RuntimeMeasured, Speed, Timed
from pinfer_tune.measure.workload import Workload
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.results.objective import Objective
from pinfer_tune.results.tuned import RuntimeTuned, Setting, find_any_tuned
from pinfer_tune.search.confirming import summary
from pinfer_tune.system import pauses, worker
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.external.build import open_program
from pinfer_tune.targets.external.knobs import Space, lossy_changes
from pinfer_tune.targets.external.planner import SPARE_TOKENS
from pinfer_tune.targets.external.private_text import PrivateText
from pinfer_tune.targets.external.program import Job, Program, TakesNoWorkloadError
from pinfer_tune.targets.external.target import RuntimeTarget
from pinfer_tune.targets.external.watching import Bounds

_LEAST_PAIRS, _MOST_PAIRS = 3, 20
_USUAL_PROMPT_TOKENS = _USUAL_ANSWER_TOKENS = 128


@dataclass(frozen=True)
class Rival:
    name: str  # a runtime, its description, or a folder that was tuned for it
    folder: Path | None  # --runtime-path
    time_s: float

    def __post_init__(self) -> None:
        if not self.name:
            raise InputError("--against needs a runtime, such as llama.cpp")
        if not 0 < self.time_s < math.inf:
            raise InputError(f"--against-time must be more than 0 s, not {self.time_s:g} s")


@dataclass(frozen=True)
class Against:
    """The other runtime's figures. Each ratio is above 1 where ours is faster."""

    runtime: str
    tokens_per_s: float
    ratio: float
    low: float
    high: float
    pairs: int
    time_to_first_token_s: float | None
    first_token: Ratio | None
    request_latency_s: float | None
    request: Ratio | None
    peak_rss_bytes: int
    is_within_budget: bool
    command: str
    notes: list[str]

    @property
    def ratios(self) -> dict[str, Ratio]:
        decoding = Ratio(self.ratio, self.low, self.high, self.pairs)
        found = {
            "decoding": decoding,
            "first token": self.first_token,
            "whole request": self.request,
        }
        return {name: ratio for name, ratio in found.items() if ratio}


def requests_of(prompt_tokens: int | None, answer_tokens: int | None, context: int) -> Workload:
    """Of a comparison without a workload."""
    prompt = prompt_tokens or min(_USUAL_PROMPT_TOKENS, context // 4)
    answer = answer_tokens or min(_USUAL_ANSWER_TOKENS, (context - prompt) // 2)
    if (needed := prompt + answer + SPARE_TOKENS) > context:
        raise InputError(
            f"a prompt of {prompt} tokens and an answer of {answer} need --context {needed}"
        )
    return Workload("lengths", prompt, 0, max(answer, 2), prompt + answer)


def _tuned_rival(name: str) -> RuntimeTuned | None:
    if not (found := find_any_tuned(name)):
        return None
    if not isinstance(found[0], RuntimeTuned):
        raise InputError(f"{name} is a config of our own engine; `gate` compares two of those")
    if found[0].runtime.own_description:
        raise InputError(
            f"{name} was tuned with a description of your own, which it does not hold; "
            "give that file to --against, with the tuned values as its defaults"
        )
    return found[0]


def _check_shapes(ours: ModelSpec, model: str) -> None:
    """A model that we cannot read passes."""
    try:
        theirs = describe_shapes(model).architecture
    except InputError:
        return
    if shapes_of(theirs) != shapes_of(ours):
        raise InputError(f"--against was tuned for {model}, which is another model")


def _open(rival: Rival, job: Job, *, needs_workload: bool) -> tuple[Program, Job, Setting]:
    name, tuned = rival.name, _tuned_rival(rival.name)
    if tuned:
        folder = job.folder or Path(tuned.runtime.program).parent
        name, job = tuned.backend, replace(job, model=tuned.model, folder=folder)
    try:
        program = open_program(name, job)
    except TakesNoWorkloadError:
        if needs_workload:
            raise
        program = open_program(name, job := replace(job, workload=None))
    values = Space(program.knobs, program.allows).default.root
    kept = (
        {knob: tuned.params.root.get(knob, usual) for knob, usual in values.items()}
        if tuned
        else {}
    )
    return program, job, Setting(values | kept)


def _ratio(
    slower: Sequence[Speed], faster: Sequence[Speed], seconds: Callable[[Speed], float | None]
) -> Ratio | None:
    sides = [[seconds(run) or 0 for run in runs] for runs in (slower, faster)]
    return paired_ratio(*sides) if min(map(min, sides)) else None


def _notes(
    deployed: Deployment, job: Job, program: Program, params: Setting, theirs: Speed
) -> list[str]:
    prepared, name, notes = deployed.prepared, program.name, []
    if job.workload and (sent := program.timed_workload) and str(sent) != str(job.workload):
        notes.append(f"Both had {sent}, which is the nearest that {name} can be timed on.")
    if theirs.peak_rss_bytes > prepared.memory_bytes:
        notes.append(
            f"{name} took {format_size(theirs.peak_rss_bytes)}, and our engine kept to "
            f"{format_size(prepared.memory_bytes)}, so this is not the same memory. To hold both "
            "to it, run this command in a container or a control group with that limit."
        )
    if not theirs.request_latency_s:
        notes.append(f"{name} gave its own figure, for a prompt and a length of its own.")
    if job.model != prepared.model:
        notes.append(f"{name} ran {job.model}, which it was tuned for.")
    elif (quant := prepared.store.manifest.quant) != "own":
        notes.append(f"Our engine ran the model at {quant}, and {name} as it lies.")
    if deployed.spec.params.lossy:
        notes.append("Our config skips work, inside its quality budget.")
    if changed := lossy_changes(program.knobs, params.root):
        lossy = ", ".join(f"{knob}={params.root[knob]}" for knob in changed)
        notes.append(f"{name} ran with {lossy}, which loses quality.")
    return notes


def race_against(
    rival: Rival, deployed: Deployment, setup: Setup, workload: Workload, reporter: Reporter
) -> tuple[Timed, Workload, Against]:
    """Each side runs once untimed, so that the page cache is as warm as it will get.

    Both get the workload that it returns, since a server needs spare context and a few tokens.
    """
    prepared, texts = deployed.prepared, read_texts(setup.text)
    job = Job(
        prepared.model, rival.folder, texts, "speed", prepared.context, prepared.memory_bytes,
        max_kl=0, time_s=rival.time_s, reporter=reporter, workload=workload,
    )  # fmt: skip
    program, job, params = _open(rival, job, needs_workload=workload.name != "lengths")
    if job.model and job.model != prepared.model and Path(job.model).is_absolute():
        worker.call(partial(_check_shapes, prepared.store.architecture, job.model))
    program.fetch_model()
    workload = program.timed_workload or workload
    reporter.note(f"Measuring {prepared.model} on {workload}.")
    run_theirs = partial(program.run, params.root, Bounds(program.first_run_s), confirming=True)

    def theirs() -> RuntimeMeasured:
        try:
            return pauses.unpaused(run_theirs)
        except RunError as error:
            cause = PrivateText(texts, reporter).masked(error)
            raise RunError(f"a run of {program.name} failed: {cause}") from None

    our_runs, their_runs = list[Timed](), list[RuntimeMeasured]()
    sides = [
        lambda: our_runs.append(time_requests(deployed.spec, deployed.whole_requests(workload))),
        lambda: their_runs.append(theirs()),
    ]
    started = time.monotonic()
    with pauses.watching(), reporter.task(f"Taking turns with {program.name}") as update:
        deadline = started + rival.time_s
        for _ in rounds(sides, least=1 + _LEAST_PAIRS, most=1 + _MOST_PAIRS, deadline=deadline):
            update(min((time.monotonic() - started) / rival.time_s, 1))
    del our_runs[0], their_runs[0]

    ours, other = [run.measured for run in our_runs], summary(their_runs)
    decoding = _ratio(their_runs, ours, lambda run: 1 / run.tokens_per_s)
    assert decoding
    target = RuntimeTarget(
        job, program, Space(program.knobs, program.allows), Objective(), reporter
    )
    against = Against(
        runtime=program.name,
        tokens_per_s=other.tokens_per_s,
        **vars(decoding),
        time_to_first_token_s=other.time_to_first_token_s,
        first_token=_ratio(
            their_runs, ours, lambda run: run.request_latency_s and run.time_to_first_token_s
        ),
        request_latency_s=other.request_latency_s,
        request=_ratio(their_runs, ours, lambda run: run.request_latency_s),
        peak_rss_bytes=other.peak_rss_bytes,
        is_within_budget=other.peak_rss_bytes <= prepared.memory_bytes,
        command=str(target.launch(params)[0]),
        notes=_notes(deployed, job, program, params, other),
    )
    middle = sorted(our_runs, key=lambda run: run.measured.tokens_per_s)[len(ours) // 2]
    measured = middle.measured.model_copy(update=dict(summary(ours)))
    return replace(middle, measured=measured), workload, against
