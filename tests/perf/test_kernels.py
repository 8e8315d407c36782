"""The kernels, on synthetic weights. These record speeds, and pass or fail on counts alone."""

import numpy as np
import pytest

from pinfer_tune.hooks import registry
from pinfer_tune.measure.kernels import Shape, ffn_layout, row_products
from pinfer_tune.model.blocks import matrix_bytes
from pinfer_tune.system import native
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.units import MIB

QUANTS = ["f16", "q8_0", "q4_0"]
SHAPE = Shape(4096, 11008)


@pytest.mark.benchmark(group="row products (synthetic)")
@pytest.mark.parametrize("quant", QUANTS)
def test_row_products(benchmark, quant):
    memory = native.allocate(np.uint8, 512 * MIB)
    step = row_products(registry.backend("native"), quant, SHAPE, memory, usable_cores())
    assert benchmark(step) == matrix_bytes(quant, SHAPE.neurons, SHAPE.hidden)


@pytest.mark.benchmark(group="FFN (synthetic)")
@pytest.mark.parametrize(("record", "density"), [("tile", 1), ("neuron", 0.1)])
@pytest.mark.parametrize("quant", QUANTS)
def test_ffn(pinfer_benchmark, quant, record, density):
    counters = pinfer_benchmark.backend("native", quant=quant, record=record, density=density)
    whole = ffn_layout(quant, record, SHAPE).layer_bytes
    assert counters["weight_bytes"] == pytest.approx(density * whole, rel=0.01)
