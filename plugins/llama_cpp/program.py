"""An installed llama-server, opened on a GGUF file, for a search."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pinfer_tune.plugins.gguf import GgufReader
from pinfer_tune.plugins.gguf.header import read_parts
from pinfer_tune.plugins.gguf.remote import RemoteGguf
from pinfer_tune.plugins.llama_cpp import NAME, client, knobs
from pinfer_tune.plugins.llama_cpp.build import build_of
from pinfer_tune.plugins.llama_cpp.dialect import KNOBS, Dialect, arguments
from pinfer_tune.plugins.llama_cpp.fidelity import check_gguf
from pinfer_tune.plugins.llama_cpp.knobs import Situation

from pinfer_tune.measure import quality
from pinfer_tune.measure.speed import RuntimeMeasured
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.launch import Launch
from pinfer_tune.system import worker
from pinfer_tune.system.errors import InputError, WrongAnswerError
from pinfer_tune.system.memo import digest, file_digest
from pinfer_tune.targets.external.knobs import Values
from pinfer_tune.targets.external.planner import Planner
from pinfer_tune.targets.external.program import Job, Program, Quality
from pinfer_tune.targets.external.watching import Bounds

_LONGEST_CHECKED_PROMPT, _CHECKED_TOKENS = 1024, 64
_LEAST_CONTEXT = 256
_FLOATS = ("F32", "F16", "BF16")
_WRONG_DISTANCE = 0.5  # far above rounding; a wrong output is about 1 off
_SLOWEST_BYTES_PER_S, _START_S = 3e6, 120  # with the passes of a first run over the weights


def _notes() -> Iterator[str]:
    if names := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        yield f"It was measured without {', '.join(names)}, which would change a launch from here."
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    for file in (Path(folder, "llama.cpp/config.ini") for folder in ("/etc", home)):
        if os.path.isfile(file):  # noqa: PTH113 (Path's raises without permission)
            yield f"Newer builds take their defaults from {file}, so it may be part of this result."


def open_server(job: Job) -> "LlamaServer":
    """Checks the job, and asks the installed server what it can do."""
    reader, is_file = GgufReader(), os.path.isfile(job.model or "")  # noqa: PTH113 (for long names)
    model = job.model if is_file else job.model and reader.resolve(job.model, job.reporter)
    if not model:
        wrong = f"there is no file {job.model}" if job.model else "no MODEL was given"
        raise InputError(f"{NAME} runs a GGUF file, and {wrong}")
    if job.context < _LEAST_CONTEXT:
        raise InputError(f"timing {NAME} needs a --context of {_LEAST_CONTEXT} or more")
    path = reader.local_path(model)
    gguf = read_parts(path) if path else RemoteGguf(model).headers()
    dialect = Dialect.of(job.folder)
    check_gguf(gguf, job.context)

    def size(key: str) -> int:
        value = gguf.values.get(f"{gguf.values.get('general.architecture')}.{key}")
        return value if isinstance(value, int) else 0

    context = min(job.context, size("context_length") or job.context)
    planner = Planner(NAME, job, context)
    situation = Situation(
        build=build_of(dialect),
        gpus=dialect.gpus(),
        job=replace(job, model=model),
        prompt_tokens=planner.workload.new_tokens * job.clients,
        layers=size("block_count"),
        experts=size("expert_count") > 1,
        quantised=any(tensor.kind.name not in _FLOATS for tensor in gguf.tensors.values()),
        weight_bytes=sum(tensor.size_bytes for tensor in gguf.tensors.values()),
    )
    version = digest(dialect.version(), file_digest(Path(dialect.program)), situation.gpus)
    return LlamaServer(dialect, situation, version, str(gguf.paths[0]), planner)


class LlamaServer(Program):
    name, frugal, client_knobs = NAME, knobs.FRUGAL, ("parallel",)

    def __init__(
        self, dialect: Dialect, found: Situation, version: str, model: str, planner: Planner
    ) -> None:
        job = found.job
        self.path, self.version, self.knobs = dialect.program, version, knobs.knobs(dialect, found)
        self.notes = [*_notes(), f"{NAME} found {'; '.join(found.gpus) or 'no GPU to offload to'}."]
        self.notes += planner.notes
        self.first_run_s = _START_S + found.weight_bytes / _SLOWEST_BYTES_PER_S
        self._job, self._dialect, self._model = job, dialect, model
        self.model_file = job.model if Path(job.model or "").is_absolute() else model
        self._planner = planner
        # As long as the timed one, since the batch knobs do nothing on a short prompt.
        self._prompt = min(planner.workload.prompt_tokens, _LONGEST_CHECKED_PROMPT)
        self._likeliest: client.Distribution | None = None
        self._baseline: Values = {}  # the default, without any loss that --set has put in it
        self._reference: list[client.Distribution] | None = None

    @property
    def timed_workload(self) -> Workload:
        return self._planner.workload

    def fetch_model(self) -> None:
        assert self._job.model
        GgufReader().fetch(self._job.model)

    def allows(self, values: Values) -> bool:
        return knobs.allows(values)

    def launch(self, values: Values) -> Launch:
        job = self._job
        options = self._dialect.options(
            self._model, job.context, values, bounded=bool(job.memory_bytes), clients=job.clients
        )
        return Launch((self.path, *arguments(options)))

    def run(self, values: Values, bounds: Bounds, *, confirming: bool) -> RuntimeMeasured:
        plan, bounds = self._planner.plan(bounds, confirming=confirming)
        timing, peak_rss_bytes, likeliest = worker.call(
            partial(client.time_server, self.launch(values), bounds, plan, self._prompt)
        )
        if self._likeliest is None:
            self._likeliest = likeliest
        elif not confirming:
            moved = client.distance(self._likeliest, likeliest)
            if moved > _WRONG_DISTANCE:
                raise WrongAnswerError(f"its probabilities are {moved:.0%} off the default's")
        return self._planner.record(plan, timing, peak_rss_bytes)

    def _distributions(self, values: Values, bounds: Bounds) -> list[client.Distribution]:
        room = self._planner.room
        prompt = min(self._prompt, max(room - _CHECKED_TOKENS, room // 2))
        text, count = self._job.texts.calibration, min(_CHECKED_TOKENS, room - prompt)
        return worker.call(
            partial(client.distributions, self.launch(values), bounds, text, prompt, count)
        )

    def check(self, values: Values, bounds: Bounds) -> Quality:
        lossless = {knob.name: KNOBS[knob.name][1] for knob in self.knobs if knob.lossy}
        self._baseline = self._baseline or {**values, **lossless}
        changed = [knob for knob in self.knobs if values[knob.name] != self._baseline[knob.name]]
        lossy = any(knob.lossy for knob in changed)
        if not lossy and not any(knob.rounds for knob in changed):
            return Quality()
        self._reference = self._reference or self._distributions(self._baseline, bounds)
        pairs = zip(self._reference, self._distributions(values, bounds), strict=True)
        kl = statistics.fmean(client.divergence(*pair) for pair in pairs)
        budget = self._job.max_kl or 0
        most = quality.allowed_loss(quality.Quality(kl=kl), budget, lossy=lossy)
        if kl > most:
            limit = f"--max-kl {most:g}" if most == budget else f"the {most:g} of rounding"
            raise WrongAnswerError(f"it has a KL divergence of {kl:.3g}, over {limit}")
        return Quality(kl=kl)
