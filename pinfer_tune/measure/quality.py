"""How far an engine's outputs are from those of a reference run, which wait in a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.files import atomic_file
from pinfer_tune.model.blocks import Floats


def outputs(engine: Engine, tokens: Sequence[int], step: int) -> Iterator[Floats]:
    """Each token's output, feeding `step` at a time."""
    for count in engine.read(tokens, step):
        yield from map(engine.output, range(count))


def write_reference(spec: EngineSpec, tokens: Sequence[int], path: Path) -> None:
    engine = open_engine(spec)
    with atomic_file(path) as file:
        for output in outputs(engine, tokens, engine.chunk_size):
            file.write(output.tobytes())


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def kl_divergence(reference: Floats, logits: Floats) -> float:
    expected = _log_softmax(reference)
    return float(np.maximum((np.exp(expected) * (expected - _log_softmax(logits))).sum(), 0))


def relative_error(reference: Floats, found: Floats) -> float:
    """The mean over the rows of [layers, hidden]."""
    sizes = np.maximum(np.linalg.norm(reference, axis=1), np.finfo(np.float32).tiny)
    return float((np.linalg.norm(found - reference, axis=1) / sizes).mean())


def distance(engine: Engine, tokens: Sequence[int], reference: Path) -> float:
    """Decodes the tokens: their mean KL divergence, or for a replay their mean relative error."""
    compare = kl_divergence if engine.store.architecture.transformer else relative_error
    total = 0.0
    with reference.open("rb") as file:
        for output in outputs(engine, tokens, step=1):
            total += compare(
                np.fromfile(file, np.float32, output.size).reshape(output.shape), output
            )
    return total / len(tokens)
