"""Decides what each run of a server is sent, from the job and from the runs before."""

from dataclasses import replace

from pinfer_tune.measure.speed import RuntimeMeasured
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.objective import WORKLOAD_OBJECTIVES
from pinfer_tune.system.errors import InputError
from pinfer_tune.targets.external.driver import Plan, Timing
from pinfer_tune.targets.external.program import Job
from pinfer_tune.targets.external.prompts import Prompts
from pinfer_tune.targets.external.watching import Bounds

_PROMPTS = {"speed": 128, "ttft": 1024}  # tokens; batch sizes differ only on a long one
_FEWEST_TOKENS, _MOST_TOKENS = 32, 256
_FEWEST_ANSWER_TOKENS = 8  # of a workload, since decoding is timed between tokens
SPARE_TOKENS = (
    16  # of the context, since a prompt's parts are counted apart and a server adds to it
)
_RUNS_IN_THE_TIME = 150  # a run's timed part takes about this share of --time
_CUTTING_RUNS = 4  # a run that cuts its prompts may take as long as this many
_ENDED_EARLY = (
    "The model ended some answers early. The rest of their tokens were asked for again, "
    "and the waits for those requests' first tokens were not counted."
)


class Planner:
    def __init__(self, name: str, job: Job, context: int) -> None:
        """`context` is the job's, or the model's own if that is less."""
        if job.objective not in (*_PROMPTS, *WORKLOAD_OBJECTIVES):
            raise InputError(f"with {name}, the objective is speed, ttft, latency or throughput")
        if job.objective in WORKLOAD_OBJECTIVES and not job.workload:
            raise InputError(f"the objective {job.objective} needs a workload")
        self._job, self.room = job, context - SPARE_TOKENS
        if self.room < 2 * _FEWEST_TOKENS:
            raise InputError(f"a context of {context} is too short to time {_FEWEST_TOKENS} tokens")
        self.notes: list[str] = []
        if job.workload:
            answer = max(job.workload.answer_tokens, _FEWEST_ANSWER_TOKENS)
            self.workload = replace(job.workload, answer_tokens=answer).scaled_to(self.room)
            if str(self.workload) != str(job.workload):
                self.notes.append(
                    f"It was timed on {self.workload}, since an answer needs "
                    f"{_FEWEST_ANSWER_TOKENS} tokens, and the context {SPARE_TOKENS} to spare."
                )
        else:
            prompt = min(_PROMPTS[job.objective], self.room // 2)
            self.workload = Workload(job.objective, prompt, 0, _FEWEST_TOKENS, context)
        self._prompts: dict[str, Prompts] = {}  # by the text that they were cut from

    def plan(self, bounds: Bounds, *, confirming: bool) -> tuple[Plan, Bounds]:
        text = self._job.texts.evaluation if confirming else self._job.texts.calibration
        if self._prompts and text not in self._prompts:
            bounds = replace(bounds, timeout_s=_CUTTING_RUNS * bounds.timeout_s)
        return Plan(self.workload, text, self._prompts.get(text)), bounds

    def record(self, plan: Plan, timing: Timing, peak_rss_bytes: int) -> RuntimeMeasured:
        job = self._job
        if not self._prompts and not job.workload and job.objective == "speed":
            affordable = round(timing.tokens_per_s * job.time_s / _RUNS_IN_THE_TIME)
            most = min(_MOST_TOKENS, self.room - self.workload.prompt_tokens)
            tokens = min(max(affordable, _FEWEST_TOKENS), most)
            self.workload = replace(self.workload, answer_tokens=tokens)
        self._prompts[plan.text] = timing.prompts
        if timing.ended_early and _ENDED_EARLY not in self.notes:
            self.notes.append(_ENDED_EARLY)
        return RuntimeMeasured(
            tokens_per_s=timing.tokens_per_s,
            peak_rss_bytes=peak_rss_bytes,
            time_to_first_token_s=timing.first_token_s,
            request_latency_s=timing.latency_s if job.workload else None,
            total_tokens_per_s=timing.total_tokens_per_s if job.workload else None,
        )
