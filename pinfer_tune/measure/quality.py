"""How far an engine's outputs are from those of a reference run, which wait in a file."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.sequence import Phase
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.repair import call_worker

QUALITY_TOKENS = 256
# Summing in another order can move a quantised activation by one step. That is not a loss.
_ROUNDING_KL, _ROUNDING_ERROR = 5e-3, 2e-2


@dataclass(frozen=True)
class Quality:
    """The fields of the same names in Measured."""

    kl: float | None = None
    top1_agreement: float | None = None
    perplexity_change: float | None = None
    error: float | None = None

    @property
    def loss(self) -> float:
        """What the quality budget bounds."""
        loss = self.error if self.kl is None else self.kl
        return math.inf if loss is None or math.isnan(loss) else loss


@dataclass(frozen=True)
class SourceLoss:
    """A store with nothing skipped, against the user's file. Measured has the same fields."""

    source_kl: float | None = None
    source_top1_agreement: float | None = None
    source_error: float | None = None


def allowed_loss(quality: Quality, budget: float, *, lossy: bool) -> float:
    return budget if lossy else max(budget, _ROUNDING_ERROR if quality.kl is None else _ROUNDING_KL)


def outputs(engine: Engine, tokens: Sequence[int], phase: Phase) -> Iterator[Floats]:
    """Each token's output."""
    for count in engine.read(tokens, phase):
        yield from map(engine.output, range(count))


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _divergence(expected: NDArray[np.float64], found: NDArray[np.float64]) -> float:
    return float(np.maximum((np.exp(expected) * (expected - found)).sum(), 0))


def kl_divergence(reference: Floats, logits: Floats) -> float:
    return _divergence(_log_softmax(reference), _log_softmax(logits))


def _mean_layer_error(reference: Floats, found: Floats) -> float:
    """The mean over the rows of [layers, hidden]."""
    sizes = np.maximum(np.linalg.norm(reference, axis=1), np.finfo(np.float32).tiny)
    return float((np.linalg.norm(found - reference, axis=1) / sizes).mean())


def _compare_logits(pairs: Iterator[tuple[Floats, Floats]], tokens: Sequence[int]) -> Quality:
    divergences, agreed, surprises = [], [], []
    for following, pair in enumerate(pairs, 1):
        expected, found = map(_log_softmax, pair)
        divergences.append(_divergence(expected, found))
        agreed.append(expected.argmax() == found.argmax())
        if following < len(tokens):
            surprises.append(expected[tokens[following]] - found[tokens[following]])
    change = math.expm1(sum(surprises) / max(len(surprises), 1))
    return Quality(float(np.mean(divergences)), float(np.mean(agreed)), change)


def _open_alone(spec: EngineSpec) -> Engine:
    gc.collect()  # two engines at once would pass the memory budget
    return open_engine(spec, full_context=True)  # routing slack loses most in the smallest cache


def compare_outputs(
    spec: EngineSpec, passages: Sequence[Sequence[int]], expected: BinaryIO, *, decode: bool
) -> Quality:
    """Compares with each token's float32 output in a file. Without `decode`, it prefills."""
    engine = _open_alone(spec)
    expected.seek(0)
    pairs = (
        (np.frombuffer(expected.read(found.nbytes), np.float32).reshape(found.shape), found)
        for passage in passages
        for found in outputs(engine, passage, "decode" if decode else "prefill")
    )
    if engine.store.architecture.transformer:
        return _compare_logits(pairs, [token for passage in passages for token in passage])
    return Quality(error=float(np.mean([_mean_layer_error(*pair) for pair in pairs])))


@dataclass(frozen=True)
class ReferenceRun:
    """A reference engine's outputs. Each config is compared in a new engine in this process."""

    tokens: Sequence[int]
    _expected: BinaryIO

    def quality(self, spec: EngineSpec, *, decode: bool, limit: int | None = None) -> Quality:
        """Without `decode`, the text is read in chunks, which is faster."""
        return compare_outputs(spec, [self.tokens[:limit]], self._expected, decode=decode)


@contextmanager
def reference_run(reference: EngineSpec, tokens: Sequence[int]) -> Iterator[ReferenceRun]:
    with TemporaryFile() as file:
        engine = _open_alone(reference)
        file.writelines(output.tobytes() for output in outputs(engine, tokens, "prefill"))
        del engine
        yield ReferenceRun(tokens, file)


def _quality_when_decoding(
    spec: EngineSpec, reference: EngineSpec, tokens: Sequence[int]
) -> Quality:
    with reference_run(reference, tokens) as run:
        return run.quality(spec, decode=True)


def measure_quality(
    spec: EngineSpec,
    reference: EngineSpec,
    text: Sequence[int],
    decoded: int,
    timeout_s: float = math.inf,
) -> Quality:
    """Uses the tokens that a timed run `decoded`: more if the config is lossy, fewer if not."""
    count = max(decoded, QUALITY_TOKENS) if spec.params.lossy else min(decoded, QUALITY_TOKENS // 2)
    return call_worker(partial(_quality_when_decoding, spec, reference, text[:count]), timeout_s)
