"""A synthetic ReLU replay with a 7B model's layer shapes, and the spectra of a captured one.

Every matrix, and the inputs' covariance, has full rank and random singular vectors. Tokens and
layers are independent, so a cache or a look-ahead gains nothing from their order.
"""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pinfer_tune.model.replay import INPUTS_FILE, ReplayInfo, layer_file, new_replay

LAYERS, HIDDEN, NEURONS, TOKENS, ACTIVITY = 4, 4096, 11008, 3072, 0.1
# Of the gates' means, in standard deviations. The busiest fifth then carry 70% of the activations.
SPREAD = 1.0


def spectrum(matrix: torch.Tensor) -> torch.Tensor:
    """Its singular values, stretched over HIDDEN of them, at an RMS of 1."""
    values = torch.linalg.svdvals(matrix.float()).numpy()
    logs = np.interp(np.linspace(0, 1, HIDDEN), np.linspace(0, 1, len(values)), np.log(values))
    stretched = torch.tensor(np.exp(logs), dtype=torch.float32)
    return stretched / stretched.square().mean().sqrt()


def shuffled(basis: torch.Tensor) -> torch.Tensor:
    """Other orthonormal columns, without the cost of another QR."""
    rows, cols = basis.shape
    return basis[torch.randperm(rows)][:, torch.randperm(cols)] * torch.randn(rows, 1).sign()


def write_synthetic(captured: Path, out: Path) -> None:
    torch.manual_seed(0)
    source = ReplayInfo.model_validate_json((captured / "replay.json").read_text())
    recorded = load_file(captured / INPUTS_FILE)["inputs"].float().split(source.hidden, dim=1)
    tall, square = (torch.linalg.qr(torch.randn(rows, HIDDEN)).Q for rows in (NEURONS, HIDDEN))
    info = ReplayInfo(
        model="synthetic 7B layers", layers=[str(n) for n in range(LAYERS)], hidden=HIDDEN,
        neurons=NEURONS, activation="relu", gated=True, biased=False, tokens=TOKENS, synthetic=True,
    )  # fmt: skip
    centre = float(torch.special.ndtri(torch.tensor(ACTIVITY))) * math.hypot(1, SPREAD)
    with new_replay(out, info) as folder:
        inputs = []
        for layer in range(LAYERS):
            like = layer * (len(source.layers) - 1) // (LAYERS - 1)
            theirs, seen = load_file(captured / layer_file(like)), recorded[like]
            gate, up, down = (
                (shuffled(tall) * spectrum(theirs[part])) @ shuffled(square)
                for part in ("up", "up", "down")
            )
            x = (torch.randn(TOKENS, HIDDEN) * spectrum(seen - seen.mean(0))) @ shuffled(square)
            # The inputs get a mean, and each gate row leans against it by its own amount.
            mean = torch.randn(HIDDEN).sign()
            leanings = (centre + SPREAD * torch.randn(NEURONS)) * (x @ gate.T).std(0)
            gate += torch.outer(leanings - gate @ mean, mean / HIDDEN)
            inputs.append((x + mean).half())
            tensors = {"gate": gate, "up": up, "down": down.T.contiguous()}
            save_file({name: t.half() for name, t in tensors.items()}, folder / layer_file(layer))
        save_file({"inputs": torch.cat(inputs, dim=1)}, folder / INPUTS_FILE)
