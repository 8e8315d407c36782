"""PowerInfer's solver reads the activation files with torch, which writing them does without."""

from pathlib import Path

import numpy as np
import pytest
import torch
from relu_models import LAYERS, NEURONS, relu_llama
from support import cli

from pinfer_tune.results.tuned import find_tuned


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("powerinfer")
    setup = ["--max-kl", 0, "--time", "1s", "--set", "order=frequency"]
    cli("run", relu_llama(root / "model"), *setup, "--out", root / "tuned")
    cli("export", root / "tuned", "--to", "powerinfer")
    return root / "tuned"


@pytest.mark.parametrize("weights_only", [True, False])
def test_torch_loads_the_profiles_counts(tuned, weights_only):
    store = find_tuned(str(tuned))[0].store  # the model fits, so the folder has no counts
    with np.load(next(Path(store.folder).glob(f"{store.weights}-*/profile-*.npz"))) as profile:
        counts = profile["counts"][:, 0]
    for layer in range(LAYERS):
        path = tuned / f"powerinfer/activation/activation_{layer}.pt"
        loaded = torch.load(path, weights_only=weights_only)
        assert loaded.dtype == torch.int64
        assert loaded.tolist() == [*counts[layer], *[0] * (-NEURONS % 256)]
