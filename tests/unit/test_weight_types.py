"""Every GGUF type, against the gguf package's own dequantiser."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from rounding import TIGHT, kernel_error

from pinfer_tune.hooks import registry
from pinfer_tune.measure.checking import Case
from pinfer_tune.model.blocks import to_panels, unpack_panels
from pinfer_tune.model.weight_types import WEIGHT_TYPES, dequantise, quantise
from pinfer_tune.plugin import Layout

QUANTS = [quant for quant in WEIGHT_TYPES if quant != "q2"]


def gguf_type(quant):
    return gguf.GGMLQuantizationType[quant.upper()]


def test_every_type_that_the_package_decodes_is_the_engines_too():
    decoded = {kind.name.lower() for kind in gguf.quants._type_traits}
    assert decoded | {"f16"} == set(QUANTS)


@pytest.mark.parametrize("quant", QUANTS)
def test_any_bytes_decode_as_the_package_decodes_them_and_panels_take_no_more(quant):
    kind = WEIGHT_TYPES[quant]
    blocks = np.random.default_rng(0).integers(0, 256, (24, 16, kind.block_bytes), np.uint8)
    panels = to_panels(blocks, quant)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks.reshape(24, -1), gguf_type(quant))
        np.testing.assert_array_equal(dequantise(blocks, quant), expected)
        np.testing.assert_array_equal(unpack_panels(panels, quant, 16 * kind.block_cols), expected)
    assert panels.nbytes == blocks.nbytes
    assert not dequantise(np.zeros_like(blocks), quant).any()


def test_bf16_rounds_as_the_package_does():
    values = np.random.default_rng(0).standard_normal((4, 4096), np.float32)
    values[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    expected = gguf.quantize(values, gguf_type("bf16"))
    np.testing.assert_array_equal(quantise(values, "bf16").reshape(4, -1), expected)


@pytest.mark.parametrize("quant", QUANTS)
def test_the_kernels_compute_the_formula_with_three_types_in_a_tile(isa, quant):
    """Each type is the gate once, up once and down once."""
    gate, down = (QUANTS[QUANTS.index(quant) - back] for back in (1, 2))
    case = Case(Layout(quant, "tile", "silu", True, 512, 1, 256, down, 256, gate), tokens=5)
    found = case.run(registry.backend("native"), 256, 2)
    assert kernel_error(case.layout, case.records, found) < TIGHT


WITHOUT_GGUF = """
import sys
from pinfer_tune.hooks import registry
from pinfer_tune.measure.checking import spot_check
from pinfer_tune.model.weight_types import WEIGHT_TYPES
from pinfer_tune.plugin import Layout

for quant, kind in WEIGHT_TYPES.items():
    if not (kind.has_codebook or kind.encode):
        layout = Layout(quant, "tile", "silu", True, 256, 1, 256, None, 256)
        assert not spot_check(registry.backend("native"), layout, 1)
assert "gguf" not in sys.modules
"""


def test_only_a_codebook_type_imports_the_package():
    subprocess.run([sys.executable, "-c", WITHOUT_GGUF], check=True)
