"""MXFP4 in NumPy, against the gguf library."""

import gguf
import numpy as np

from pinfer_tune.model.blocks import to_panels, unpack_panels
from pinfer_tune.model.weight_types import dequantise, quantise


def test_every_exponent_and_code_decodes_as_in_gguf_also_from_panels():
    blocks = np.random.default_rng(0).integers(0, 256, (256, 3, 17), np.uint8)
    blocks[:, 1, 0], blocks[:, 1, 1:] = np.arange(256), np.arange(16) * 17
    panels = to_panels(blocks, "mxfp4")
    assert panels.size == blocks.size
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(blocks.reshape(256, -1), gguf.GGMLQuantizationType.MXFP4)
        np.testing.assert_array_equal(dequantise(blocks, "mxfp4"), expected)
        np.testing.assert_array_equal(unpack_panels(panels, "mxfp4", 96), expected)


def test_made_up_weights_are_rounded_as_in_gguf():
    values = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    values[0], values[1] = 0, np.arange(-32, 32) / 4 + 0.25  # zeros, and ties
    kind = gguf.GGMLQuantizationType.MXFP4
    expected = gguf.dequantize(gguf.quantize(values, kind), kind)
    np.testing.assert_array_equal(dequantise(quantise(values, "mxfp4"), "mxfp4"), expected)
