"""A lossy selector's calibration: its weights, and each layer's thresholds by sparsity."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.hooks.selector import LossySelector, stage_shapes
from pinfer_tune.model.blocks import PANEL, Matrix, matrix_bytes
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Store
from pinfer_tune.system.archive import read_archive, read_bytes
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import round_up

SCHEMA_VERSION = 1

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Curves:
    """What each level of sparsity did, on calibration tokens that no predictor was fitted on."""

    levels: Doubles  # ascending, from 0; the others are [layers, levels]
    damage: Doubles  # the squared error of the layer's output; in a replay, the relative error
    touched: Doubles  # share of the routed experts' bytes, with the predictor's
    recall: Doubles  # of the neurons that fired, as a profile counts them
    precision: Doubles


@dataclass(frozen=True)
class Skipping:
    """One layer's rule at one level. Neurons are by their original ids."""

    stages: list[Matrix]  # a predictor's; none for a threshold
    biases: Floats | None  # [neurons], a predictor's
    floors: Floats | None  # [2, neurons] for a threshold; [neurons] for a predictor, without ReLU
    mean: Floats  # [hidden]: what the skipped neurons add on average


def _between(levels: Doubles, level: float, rows: NDArray[Any]) -> Floats:
    weights = [np.interp(level, levels, row) for row in np.eye(len(levels))]
    mixed: Floats = (weights @ rows).astype(np.float32)
    return mixed


def _skipping(
    archive: Any, selector: LossySelector, store: Store, layer: int, level: float
) -> Skipping:
    layout, levels = store.packing.layouts[layer], archive["levels"]
    stages = []
    for index, (stage, cols) in enumerate(stage_shapes(selector, layout)):
        rows = layout.experts * round_up(stage.rows, PANEL)
        data = read_bytes(archive, f"{layer}.stage{index}", matrix_bytes(stage.quant, rows, cols))
        stages.append(Matrix(data, stage.quant, rows, cols))
    # The lowest level skips nothing, and has no threshold to draw a line from.
    cuts = _between(levels[1:], level, archive[f"{layer}.cuts"][1:]).reshape(2, 1)
    mean = _between(levels, level, archive[f"{layer}.means"]).reshape(layout.hidden)
    # A threshold may have been calibrated on tiles, whose experts end in padding.
    units = archive[f"{layer}.units"].astype(np.float32).reshape(2, layout.experts, -1)
    units = units[..., : layout.expert_neurons].reshape(2, layout.neurons)
    if not stages:
        return Skipping([], None, cuts * units, mean)
    biases = archive[f"{layer}.biases"].astype(np.float32).reshape(layout.neurons)
    if store.architecture.rectified:
        return Skipping(stages, biases - cuts[0] * units[0], None, mean)
    return Skipping(stages, biases, cuts[0] * units[0], mean)


@dataclass(frozen=True)
class Calibration:
    """A NumPy archive, of which each method reads only its own part."""

    path: Path

    def curves(self) -> Curves:
        with read_archive(self.path, SCHEMA_VERSION, "calibration") as archive:
            return Curves(*(archive[field.name] for field in fields(Curves)))

    def skippings(
        self, selector: LossySelector, store: Store, sparsity: Sequence[float]
    ) -> list[Skipping | None]:
        with read_archive(self.path, SCHEMA_VERSION, "calibration") as archive:
            made_for = (archive["weights"].item(), archive["selector"].item())
            if made_for != (store.manifest.weights, selector.name):
                raise InputError(f"{self.path} was made for other weights or another selector")
            return [
                _skipping(archive, selector, store, layer, level) if level else None
                for layer, level in enumerate(sparsity)
            ]
