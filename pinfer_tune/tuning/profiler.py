"""Makes a profile by watching the engine run the calibration text."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.generation import Sampler, continuation
from pinfer_tune.engine.profile import TRACE_DEPTH, Profile, Trace
from pinfer_tune.errors import InputError
from pinfer_tune.model.quants import Floats
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.texts import Texts

# The model continues a shorter text. Search and confirmation each need half of the evaluation.
_MIN_TOKENS = 512
_MAX_CALIBRATION_TOKENS, _MAX_EVALUATION_TOKENS = 2048, 1024


class _Recorder:
    """Counts in memory. The trace's ids go to a file, since they grow with model and text."""

    def __init__(self, engine: Engine, tokens: int, ids: BinaryIO) -> None:
        self._engine, self._ids = engine, ids
        self._model = model = engine.store.architecture
        self.counts = np.zeros((model.layers, model.experts, model.neurons), np.uint32)
        self.spans = np.zeros((tokens, model.layers, 1 + TRACE_DEPTH, 2), np.int64)
        self.first_token, self.width = 0, 1
        self._order = engine.store.neuron_order()
        names = [f"{layer}.down_norms" for layer in range(model.layers)]
        self._down_norms = engine.store.load({n: engine.store.manifest.tensors[n] for n in names})

    def _original(self, layer: int, values: Floats) -> Floats:
        """Puts a row of a layer's neurons back in their original order. Experts never move."""
        if self._order.ids is None or len(values) != self._order.layout.neurons:
            return values
        restored = np.empty_like(values)
        restored[self._order.originals(layer)] = values
        return restored

    def record(self, layer: int, tokens: int) -> None:
        self._count(layer, tokens)
        ffn = self._engine.ffn
        assert ffn.needed
        self.width = ffn.needed.width
        for token, scores in enumerate(ffn.needed.scores[:tokens]):
            self._trace(token, layer, 0, np.flatnonzero(self._original(layer, scores)))
        for ahead in range(1, min(TRACE_DEPTH + 1, self._model.layers - layer)):
            for token, row in enumerate(ffn.selector.guess(layer + ahead, tokens).scores[:tokens]):
                scores = self._original(layer + ahead, row)
                units = np.flatnonzero(scores)
                self._trace(token, layer, ahead, units[np.argsort(-scores[units], kind="stable")])

    def _trace(self, token: int, layer: int, ahead: int, units: NDArray[np.intp]) -> None:
        self.spans[self.first_token + token, layer, ahead] = self._ids.tell() // 4, len(units)
        self._ids.write(units.astype(np.int32).tobytes())

    def _by_expert(self, values: Floats) -> Floats:
        return values.reshape(self._model.experts, -1)[:, : self._model.neurons]

    def _count(self, layer: int, tokens: int) -> None:
        task = self._engine.ffn.layers[layer].task
        down_norms = self._by_expert(self._down_norms.vector(f"{layer}.down_norms"))
        assert task.activations is not None
        for token in range(tokens):
            experts = np.flatnonzero(task.scales[token])
            sizes = np.abs(self._by_expert(self._original(layer, task.activations[token]))[experts])
            if self._model.rectified:
                fired = sizes > 0
            else:  # nothing is ever 0, so the upper half of each expert's contributions counts
                sizes *= down_norms[experts]
                fired = sizes > np.median(sizes, axis=1, keepdims=True)
            self.counts[layer, experts] += fired
        task.activations[:tokens] = 0


def _lengthen(engine: Engine, tokens: list[int], seed: int) -> list[int]:
    sampler = Sampler(temperature=1, top_p=0.95, seed=seed)
    while len(tokens) < _MIN_TOKENS:
        tokens += continuation(
            engine, tokens[-(engine.context // 2) :], sampler, _MIN_TOKENS - len(tokens)
        )
    return tokens


def _encode(engine: Engine, text: str, limit: int, seed: int) -> list[int]:
    if not (tokens := Tokenizer.of(engine.store).encode(text)[:limit]):
        raise InputError("the model's tokenizer finds no tokens in the text")
    return _lengthen(engine, tokens, seed)


def calibration_tokens(engine: Engine, texts: Texts) -> list[int]:
    if engine.store.architecture.transformer:
        return _encode(engine, texts.calibration, _MAX_CALIBRATION_TOKENS, seed=1)
    recorded = engine.store.architecture.replay_tokens
    return list(range(max(recorded // 3, recorded - _MAX_EVALUATION_TOKENS)))


def _tokens(engine: Engine, texts: Texts) -> tuple[list[int], list[int]]:
    model, calibration = engine.store.architecture, calibration_tokens(engine, texts)
    if model.transformer:
        return calibration, _encode(engine, texts.evaluation, _MAX_EVALUATION_TOKENS, seed=2)
    return calibration, list(range(len(calibration), model.replay_tokens))


def make_profile(spec: EngineSpec, texts: Texts, path: Path, reporter: Reporter) -> None:
    try:
        with reporter.task("Profiling") as update, TemporaryFile(dir=path.parent) as ids:
            engine = open_engine(spec, keep_activations=True)
            calibration, evaluation = _tokens(engine, texts)
            recorder = _Recorder(engine, len(calibration), ids)
            activations = engine.ffn.layers[0].task.activations  # all layers share them
            assert activations is not None
            activations[:] = 0
            engine.ffn.after_layer = recorder.record
            for count in engine.read(calibration, engine.chunk_size):
                recorder.first_token += count
                update(recorder.first_token / len(calibration))
            ids.write(bytes(4))  # an empty file cannot be mapped
            ids.flush()
            trace = Trace(recorder.width, recorder.spans, np.memmap(ids, np.int32, "r"))
            Profile(path).write(engine.store.manifest.weights, recorder.counts, trace, evaluation)
    except OSError as error:
        raise InputError(f"cannot write the profile in {path.parent}: {error.strerror}") from error
