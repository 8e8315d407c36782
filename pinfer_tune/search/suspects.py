"""Accelerators that a search no longer trusts, whatever their other configs measured."""

from collections import defaultdict
from collections.abc import Sequence

from pinfer_tune.search.config import C
from pinfer_tune.search.study import Trial

_MOST_FAULTS = 2  # of one that has never run well


def unsound(trials: Sequence[Trial[C]]) -> set[str]:
    """A fault that depends on timing may spare some runs, so one wrong answer is enough."""
    by_name = defaultdict(list)
    for trial in trials:
        if trial.finished and trial.params.accelerator:
            by_name[trial.params.accelerator].append(trial)
    return {
        name
        for name, own in by_name.items()
        if any(trial.outcome == "wrong_answer" for trial in own)
        or (len(own) > _MOST_FAULTS and all(trial.failed for trial in own))
    }
