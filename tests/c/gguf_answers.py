"""Writes random blocks of each GGUF type, with the weights that the gguf package reads in them.

test_gguf_types.c has the format. It needs only that package, and not pinfer-tune.
"""

import re
import sys
from pathlib import Path

import gguf
import numpy as np

ROWS, COLS = 72, 512
FIELDS_LAST = {"Q2_K", "Q3_K", "Q6_K", "TQ1_0", "TQ2_0"}


def random_blocks(kind, rng):
    """Any bytes whose weights are of a similar size, so that none hides another's error."""
    if kind.name in ("F16", "BF16"):
        return gguf.quantize(rng.standard_normal((ROWS, COLS), np.float32), kind)
    cols, size = gguf.GGML_QUANT_SIZES[kind]
    kept = []
    while len(kept) < ROWS * COLS // cols:
        blocks = rng.integers(0, 256, (2048, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        kept.extend(blocks[(largest > 0.5) & (largest < 32)])
    return np.array(kept[: ROWS * COLS // cols])


def answers():
    enum = re.search(r"enum \{([^}]*)\} pt_type;", Path("csrc/pinfer.h").read_text())[1]
    for number, name in enumerate(re.findall(r"PT_(\w+)", enum)):
        if name == "Q2":  # our own
            continue
        kind = gguf.GGMLQuantizationType[name]
        blocks = random_blocks(kind, np.random.default_rng(number))
        weights = gguf.dequantize(blocks, kind).astype("<f4")
        grid = getattr(getattr(gguf.quants, name, None), "grid", None)
        codebook = np.array([] if grid is None else grid, np.int8)
        header = np.array([number, name in FIELDS_LAST, codebook.size], "<u4")
        yield from (part.tobytes() for part in (header, codebook, blocks, weights))


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(b"".join(answers()))
