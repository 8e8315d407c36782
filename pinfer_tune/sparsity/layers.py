"""What a config's lossy selector does in each layer."""

from dataclasses import dataclass

import numpy as np

from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.calibration import Calibration
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.hooks.selector import predictor_bytes
from pinfer_tune.store.store import Store


@dataclass(frozen=True)
class SelectorLayer:
    """One layer's figures, on calibration tokens that no predictor was fitted on."""

    sparsity: float
    size_bytes: int  # of its predictor
    recall: float
    precision: float
    touched: float  # share of the FFN's bytes, with the predictor's


def selector_layers(spec: EngineSpec) -> list[SelectorLayer]:
    selector = lossy_selector(spec.params.selector)
    if not (selector and spec.calibration):
        return []
    layouts, curves = Store.open(spec.store).packing.layouts, Calibration(spec.calibration).curves()
    return [
        SelectorLayer(
            level,
            predictor_bytes(selector, layouts[layer]) if level else 0,
            *(
                round(float(np.interp(level, curves.levels, curve[layer])), 4)
                for curve in (curves.recall, curves.precision, curves.touched)
            ),
        )
        for layer, level in enumerate(spec.params.by_layer("sparsity", len(layouts)))
    ]
