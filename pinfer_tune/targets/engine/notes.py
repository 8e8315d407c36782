"""Notes for the result, on what the search tried and did not choose."""

from collections.abc import Iterator, Sequence

from pinfer_tune.engine.knobs import Params
from pinfer_tune.search.outcomes import Trial
from pinfer_tune.targets.engine.variants import Variants


def unused_options(variants: Variants, trials: Sequence[Trial[Params]]) -> Iterator[str]:
    """Why a lossless config was chosen over each lossy option that ran."""
    best: dict[str | None, float] = {}
    for trial in trials:
        name = option.name if (option := variants.option(trial.params)) else None
        best[name] = max(best.get(name, 0), trial.measured.tokens_per_s if trial.measured else 0)
    lossless = best.pop(None, 0)
    for name, speed in best.items():
        against = f", against {lossless:.1f} without it" if lossless else ""
        yield (
            f"Nothing is skipped, since {name} gave no proven gain: "
            f"its best single run made {speed:.1f} tokens/s{against}."
        )


def unused_accelerators(
    variants: Variants, trials: Sequence[Trial[Params]], chosen: Params
) -> Iterator[str]:
    """What became of each accelerator that was found, and is not in the chosen config."""

    def best(name: str) -> float:
        ran = (trial.measured for trial in trials if trial.params.accelerator == name)
        return max((measured.tokens_per_s for measured in ran if measured), default=0)

    for name in sorted(variants.prepared.offloads.keys() - {chosen.accelerator}):
        own = [trial for trial in trials if trial.params.accelerator == name]
        faults = [trial.detail for trial in own if trial.failed]
        wrong = [trial.detail for trial in own if trial.outcome == "wrong_answer"]
        why = f"its trials failed ({faults[-1]})" if faults else "the search ended before its turn"
        if wrong:
            why = f"it gave a wrong answer ({wrong[0]})"
        elif best(name):
            why = f"it gave no proven gain: its best single run made {best(name):.1f} tokens/s"
            why += f", against {rival:.1f}" if (rival := best(chosen.accelerator)) else ""
        yield f"The backend {name} is not used, since {why}."
