import gguf
import numpy as np
import pytest

from pinfer_tune import InputError
from pinfer_tune.model.tensor_files import read_window
from pinfer_tune.model.weight_types import quantise


def hard_values():
    """By name: blocks of every size, ties of each kind, and what the C code leaves to NumPy."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((4000, 32), np.float32)
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    between = (halves + np.append(halves[1:], halves[-1])) / 2
    beside = [np.nextafter(between, np.float32(way)) for way in (0, 65504)]
    ties = rng.integers(-254, 255, (2000, 32)).astype(np.float32) / 2
    ties[:, 5], ties[:1000, 9], ties[1000:, 2] = 127, -127, -127
    nearly = np.nextafter(ties, np.float32(0))
    nearly[:, 5] = 127
    return {
        "sizes": noise * np.logspace(-30, 4, len(noise), dtype=np.float32)[:, None],
        "halves": np.concatenate([halves, between, -between, *beside]),
        "ties": np.vstack([ties, nearly, np.clip(ties, -8, 8)]),
        "zeros": np.repeat(np.float32([0, -0.0, 1e-45]), 32),
        "subnormal": noise * np.float32(1e-39),
        "huge": noise * np.float32(1e6),
    }


@pytest.mark.parametrize("quant", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("name", hard_values())
def test_blocks_are_those_of_the_gguf_library(quant, name):
    values = hard_values()[name].reshape(-1, 32)
    with np.errstate(all="ignore"):
        expected = gguf.quantize(values, gguf.GGMLQuantizationType[quant.upper()])
        assert quantise(values, quant).tobytes() == expected.tobytes()


@pytest.mark.parametrize("row_bytes", [7, 1000, 5000, 70000])
def test_a_window_is_that_part_of_the_matrix(tmp_path, row_bytes):
    matrix = np.random.default_rng(0).integers(0, 256, (140, row_bytes), np.uint8)
    (path := tmp_path / "file").write_bytes(b"abc" + matrix.tobytes())
    for part in (range(row_bytes), range(2, 5), range(1, row_bytes)):
        found = read_window(path, 3, row_bytes, range(8, 140), part)
        np.testing.assert_array_equal(found, matrix[8:, part])
        with pytest.raises(InputError, match="is truncated"):
            read_window(path, 3, row_bytes, range(8, 141), part)
