"""Small random models as llama.cpp's converter wrote them, with their configs and its logits.

reports/converter.py makes them, from those in random_models.py.
"""

from pathlib import Path

import numpy as np

CONVERTED = Path(__file__).with_name("converted")
NAMES = sorted(path.stem for path in CONVERTED.glob("*.gguf"))
# The windows are 11 tokens long, so their caches of 48 slots wrap.
TOKENS = np.random.default_rng(0).integers(0, 256, 60).tolist()
CONTEXT = 128


def gguf_of(name):
    return CONVERTED / f"{name}.gguf"


def logits_of(name):
    return np.load(CONVERTED / f"{name}.npy").astype(np.float32)
