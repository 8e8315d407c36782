"""Reads what version 1 of tuned.json holds for a runtime, in today's terms."""

import re
from typing import TYPE_CHECKING

from pinfer_tune.results.withholding import withheld_launch
from pinfer_tune.system.passwords import masked_model

if TYPE_CHECKING:
    from pinfer_tune.results.tuned import RuntimeTuned

_VERSION_1_MAX_KL = 0.01
# The one kind of note that quoted the program's own output.
_QUOTING_NOTE = re.compile(r"^(A finalist is out \(crash): .*", re.DOTALL)


def kl_budget(max_kl: float | None) -> float:
    """The budget that a plugin's config was tuned with. Version 1 stored null for its default."""
    return _VERSION_1_MAX_KL if max_kl is None else max_kl


def without_secrets(tuned: "RuntimeTuned") -> "RuntimeTuned":
    """Version 1 stored the launch with all its values. The file itself is left as it is."""
    model = masked_model(tuned.model)
    results = [*tuned.params.root.values(), tuned.budget.context, tuned.device.cores, model]
    launch, advice = withheld_launch(tuned.runtime.launch, results)
    notes = [*(_QUOTING_NOTE.sub(r"\1).", note) for note in tuned.notes), *advice]
    runtime = tuned.runtime.model_copy(update={"launch": launch})
    return tuned.model_copy(update={"model": model, "runtime": runtime, "notes": notes})
