"""Without a workload, the search times only decoding. This keeps its winner sound for prompts."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.speed import Measured
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.tuned import LongPrompt
from pinfer_tune.system.errors import SlowPromptsError

_SHARE_OF_THE_TIME = 0.03
_PROMPT_OVER_DECODE = 6  # times as fast, to choose a length by
_SHORTEST, _LONGEST, _ANSWER_TOKENS = 256, 2048, 17
_MOST_SLOWDOWN, _UNNOTICED_S = 1.25, 0.1


def long_prompt_workload(tokens_per_s: float, time_s: float, context: int) -> Workload:
    """As long as the time and the context allow."""
    affordable = round(_SHARE_OF_THE_TIME * time_s * _PROMPT_OVER_DECODE * tokens_per_s)
    tokens = min(max(affordable, _SHORTEST), _LONGEST)
    return Workload("long prompt", tokens, 0, _ANSWER_TOKENS, tokens).scaled_to(context)


@dataclass
class LongPrompts:
    workload: Workload
    run: Callable[[Params, Workload, float], Measured]  # in a fresh process, with a time limit
    found: dict[Params, LongPrompt] = field(default_factory=dict)

    def measure(self, params: Params, timeout_s: float) -> float:
        """Gives the seconds to the first token."""
        measured = self.run(params, self.workload, timeout_s)
        assert measured.time_to_first_token_s
        self.found[params] = LongPrompt(
            tokens=self.workload.prompt_tokens,
            time_to_first_token_s=measured.time_to_first_token_s,
            tokens_per_s=measured.tokens_per_s,
        )
        return measured.time_to_first_token_s

    def check(self, params: Params, default: Params, timeout_s: float) -> None:
        """The machine may have slowed since the default ran, so a fresh pair has the last word."""

        def allowed_s() -> float:
            return _MOST_SLOWDOWN * self.found[default].time_to_first_token_s + _UNNOTICED_S

        if self.measure(params, timeout_s) <= allowed_s():
            return
        default_s = self.measure(default, timeout_s)
        if (seconds := self.measure(params, timeout_s)) > allowed_s():
            raise SlowPromptsError(
                f"it reads {self.workload.prompt_tokens} tokens in {seconds:.1f} s, "
                f"and the default in {default_s:.1f}"
            )
