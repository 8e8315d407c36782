"""The two kinds of lossy selector that a plugin can offer.

A plugin only describes and fits. The core calibrates each layer's thresholds, and runs them in C.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from pinfer_tune.model.blocks import PANEL, matrix_bytes
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.units import round_up

LOSSLESS_SELECTORS = ("dense", "router", "gate_first")  # the core's own


@dataclass(frozen=True)
class Threshold:
    """Skips neurons inside the kernel, which saves compute but no reads.

    A neuron can stop after its gate, on a guess at its contribution, which saves up and down. Or
    it stops after up, when its contribution is known, which saves down.
    """

    name: str
    at_gate: float  # the share of the skipped neurons that stop after the gate


@dataclass(frozen=True)
class Stage:
    """One matrix of a predictor. It takes the input, or the result of the stage before it."""

    quant: Literal["f16", "q8_0", "q4_0", "q2"]
    rows: int


class Predictor(Protocol):
    """Estimates the gate from resident weights, so skipped neurons are not read either."""

    @property
    def name(self) -> str: ...

    def stages(self, neurons: int, hidden: int) -> Sequence[Stage]:
        """One, or two of which the first has at most `hidden` rows. The last has `neurons`."""

    def fit(self, gate: Floats, inputs: Floats) -> Sequence[Floats]:
        """Each stage's matrix, for one expert's gate [neurons, hidden] and [tokens, hidden] inputs.

        Their product need only follow the gate's changes: each neuron's mean is corrected.
        """


LossySelector = Threshold | Predictor


def stage_shapes(selector: LossySelector, layout: Layout) -> list[tuple[Stage, int]]:
    """Each stage with its columns."""
    if isinstance(selector, Threshold):
        return []
    stages = selector.stages(layout.expert_neurons, layout.hidden)
    return list(zip(stages, [layout.hidden, *(stage.rows for stage in stages)], strict=False))


def predictor_bytes(selector: LossySelector, layout: Layout) -> int:
    """Of one layer."""
    return sum(
        matrix_bytes(stage.quant, layout.experts * round_up(stage.rows, PANEL), cols)
        for stage, cols in stage_shapes(selector, layout)
    )
