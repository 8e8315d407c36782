"""Makes a profile by watching the engine run the calibration text."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np

from pinfer_tune.cost.typical import dense_trace
from pinfer_tune.deploy.texts import Texts
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.generation import continuation
from pinfer_tune.engine.profile import NO_COUNTS, REPLAYED_TOKENS, TRACE_TOKENS, Profile, halves
from pinfer_tune.engine.sampler import Sampler
from pinfer_tune.engine.sequence import Step
from pinfer_tune.engine.trace import TRACE_DEPTH, Trace
from pinfer_tune.model.sampling import Sampling
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.neuron_order import Counts
from pinfer_tune.store.store import Store
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter, Update

# The model continues a shorter text. Search and confirmation each need half of the evaluation.
_MIN_TOKENS = 512
MAX_CALIBRATION_TOKENS, _MAX_EVALUATION_TOKENS = 2048, 1024
PROFILING_CHUNK = 256
_COUNTED_BYTES = 6e11  # of weights, that the counted tokens go through in all
_EXCERPT_TOKENS = 64


def counted_tokens(packing: Packing) -> int:
    """The most tokens to count on. A larger model gets fewer, since each takes longer."""
    resident = packing.resident_bytes(packing.model.selectors[0])
    chunks = int(_COUNTED_BYTES / (packing.active_record_bytes + resident) / PROFILING_CHUNK)
    return min(max(chunks, 1) * PROFILING_CHUNK, MAX_CALIBRATION_TOKENS)


def counts_routes(store: Store) -> bool:
    """Whether to count whole experts. Under SiLU, the neurons of one differ little."""
    model = store.architecture
    if not model.main_ffn.top_k or model.rectified:
        return False
    is_large = counted_tokens(store.packing) < _MIN_TOKENS
    return is_large or "0.down_norms" not in store.manifest.tensors


class _RouteCounter:
    """Every neuron of an expert counts as firing when the expert is chosen."""

    def __init__(self, engine: Engine) -> None:
        self._layers = engine.ffn.layers
        ffns = engine.store.architecture.ffns
        self._routes = [np.zeros((ffn.experts, 1), np.uint32) for ffn in ffns]
        self.counts = [
            np.broadcast_to(routes, (ffn.experts, ffn.neurons))
            for routes, ffn in zip(self._routes, ffns, strict=True)
        ]

    def record(self, layer: int, step: Step) -> None:
        chosen = self._layers[layer].task.scales[: len(step.tokens)] != 0
        self._routes[layer][:, 0] += chosen.sum(axis=0, dtype=np.uint32)


class _NeuronCounter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._order = engine, engine.store.neuron_order()
        self._model = model = engine.store.architecture
        self.counts = [np.zeros((ffn.experts, ffn.neurons), np.uint32) for ffn in model.ffns]
        names = {f"{layer}.down_norms" for layer in range(len(model.layers))}
        stored = {n: tensor for n, tensor in engine.store.manifest.tensors.items() if n in names}
        self._down_norms = engine.store.load(stored) if stored else None  # only if it is packed
        for layer in engine.ffn.layers:
            assert layer.task.activations is not None
            layer.task.activations[:] = 0

    def _by_expert(self, layer: int, values: Floats) -> Floats:
        experts, neurons = self.counts[layer].shape
        return values.reshape(experts, -1)[:, :neurons]

    def record(self, layer: int, step: Step) -> None:
        task, tokens = self._engine.ffn.layers[layer].task, len(step.tokens)
        assert task.activations is not None
        for token in range(tokens):
            experts = np.flatnonzero(task.scales[token])
            activations = self._order.restore(layer, task.activations[token])
            sizes = np.abs(self._by_expert(layer, activations)[experts])
            if self._model.rectified:
                fired = sizes > 0
            else:  # nothing is ever 0, so the upper half of each expert's contributions counts
                if self._down_norms:
                    norms = self._down_norms.vector(f"{layer}.down_norms")
                    sizes *= self._by_expert(layer, norms)[experts]
                fired = sizes > np.median(sizes, axis=1, keepdims=True)
            self.counts[layer][experts] += fired
        task.activations[:tokens] = 0


class _Tracer:
    """The ids go to a file, since they grow with the model."""

    def __init__(self, engine: Engine, tokens: int, ids: BinaryIO) -> None:
        self._ffn, self._ids, self._order = engine.ffn, ids, engine.store.neuron_order()
        self._layers = len(engine.ffn.layers)
        self.spans = np.zeros((tokens, self._layers, 1 + TRACE_DEPTH, 2), np.int64)
        masked = any(layer.task.mask is not None for layer in engine.ffn.layers)
        self.first_token, self.width = 0, 1 if masked else engine.store.layout.expert_neurons

    def record(self, layer: int, step: Step) -> None:
        for ahead in range(min(TRACE_DEPTH + 1, self._layers - layer)):
            selector = self._ffn.layers[layer + ahead].selector
            chosen = selector.guess(step) if ahead else self._ffn.needed
            assert chosen
            originals = self._order.originals(layer + ahead) if self.width == 1 else None
            for token, row in enumerate(chosen.scores[: len(step.tokens)], self.first_token):
                scores = row.repeat(chosen.width) if self.width == 1 else row
                units = np.flatnonzero(scores)
                if ahead:
                    units = units[np.argsort(-scores[units], kind="stable")]
                units = units if originals is None else originals[units]
                self.spans[token, layer, ahead] = self._ids.tell() // 4, len(units)
                self._ids.write(units.astype(np.int32).tobytes())


def _lengthen(engine: Engine, tokens: list[int], seed: int) -> list[int]:
    sampler = Sampler(Sampling(top_p=0.95), seed)
    while engine.store.architecture.transformer and len(tokens) < _MIN_TOKENS:
        tokens += continuation(
            engine, tokens[-(engine.context // 2) :], sampler, _MIN_TOKENS - len(tokens)
        )
    return tokens


def _encode(store: Store, texts: Texts) -> tuple[list[int], list[int]]:
    """The tokens to calibrate on, and those to evaluate on."""
    if not store.architecture.transformer:
        recorded = store.architecture.replay_tokens
        cut = max(recorded // 3, recorded - _MAX_EVALUATION_TOKENS)
        return list(range(cut)), list(range(cut, recorded))
    tokenizer = store.load_tokenizer()
    calibration = tokenizer.encode(texts.calibration)[:MAX_CALIBRATION_TOKENS]
    evaluation = tokenizer.encode(texts.evaluation)[:_MAX_EVALUATION_TOKENS]
    if not (calibration and evaluation):
        raise InputError("the model's tokenizer finds no tokens in the text")
    return calibration, evaluation


def open_with_tokens(
    spec: EngineSpec, texts: Texts, *, keep_activations: bool = False
) -> tuple[Engine, list[int], list[int]]:
    """Tokenises first, since loading a tokenizer beside an engine would pass the memory budget."""
    calibration, evaluation = _encode(Store.open(spec.store), texts)
    return open_engine(spec, keep_activations=keep_activations), calibration, evaluation


def calibration_tokens(engine: Engine, tokens: list[int]) -> list[int]:
    return _lengthen(engine, tokens, seed=1)


def _evaluation_tokens(engine: Engine, tokens: list[int]) -> list[int]:
    return _lengthen(engine, tokens, seed=2)


def _spread(tokens: list[int], most: int) -> list[int]:
    """Excerpts from all through the text, where it has more than `most` tokens."""
    if len(tokens) <= most:
        return tokens
    count = most // _EXCERPT_TOKENS
    starts = (index * len(tokens) // count for index in range(count))
    return [token for start in starts for token in tokens[start : start + _EXCERPT_TOKENS]]


def _count(engine: Engine, tokens: list[int], update: Update) -> Counts:
    counter = _RouteCounter(engine) if counts_routes(engine.store) else _NeuronCounter(engine)
    engine.ffn.after_layer, done = counter.record, 0
    for count in engine.read(tokens):
        done += count
        update(done / (len(tokens) + TRACE_TOKENS))
    return counter.counts


def _write(engine: Engine, counts: Counts, evaluation: list[int], traced: int, path: Path) -> None:
    """The trace is of the text that trials decode. On the counted text, a hot set looks better."""
    tokens = halves(evaluation)[1][:traced]
    try:
        with TemporaryFile(dir=path.parent) as ids:
            tracer = _Tracer(engine, len(tokens), ids)
            engine.ffn.after_layer = tracer.record
            for count in engine.read(tokens):
                tracer.first_token += count
            ids.write(bytes(4))  # an empty file cannot be mapped
            ids.flush()
            trace = Trace(tracer.width, tracer.spans, np.memmap(ids, np.int32, "r"))
            Profile(path).write(engine.store.manifest.weights, counts, trace, evaluation)
    except OSError as error:
        raise InputError(f"cannot write the profile in {path.parent}: {error.strerror}") from error


def make_profile(spec: EngineSpec, texts: Texts, path: Path, reporter: Reporter) -> None:
    with reporter.task("Profiling") as update:
        store = Store.open(spec.store)
        engine, calibration, evaluation = open_with_tokens(
            spec, texts, keep_activations=not counts_routes(store)
        )
        most = counted_tokens(store.packing)
        if len(calibration) < most:
            calibration = calibration_tokens(engine, calibration)
        evaluation = _evaluation_tokens(engine, evaluation)
        counts = _count(engine, _spread(calibration, most), update)
        _write(engine, counts, evaluation, TRACE_TOKENS, path)


def save_held_out(spec: EngineSpec, texts: Texts, path: Path) -> None:
    """Writes a profile that has only the held-out tokens. The model runs only if they are few."""
    store = Store.open(spec.store)
    _, evaluation = _encode(store, texts)
    if store.architecture.transformer and len(evaluation) < _MIN_TOKENS:
        evaluation = _evaluation_tokens(open_engine(spec), evaluation)
    trace = dense_trace(store.packing).first(1)
    Profile(path).write(store.manifest.weights, NO_COUNTS, trace, evaluation)


def evaluates_on(profile: Path, store: Store, texts: Texts) -> bool:
    """Whether its held-out tokens are these texts', with at most the model's own continuation."""
    tokens = store.load_tokenizer().encode(texts.evaluation)[:_MAX_EVALUATION_TOKENS]
    held_out = Profile(profile).evaluation()
    return held_out[: len(tokens)] == tokens and len(held_out) == max(len(tokens), _MIN_TOKENS)


def reevaluate(spec: EngineSpec, texts: Texts, path: Path, reporter: Reporter) -> None:
    """Writes the profile's counts, with the held-out tokens and trace of other texts."""
    assert spec.profile
    with reporter.task("Tracing the built-in text"):
        engine, _, evaluation = open_with_tokens(spec, texts)
        counts = Profile(spec.profile).original_counts(engine.store)
        _write(engine, counts, _evaluation_tokens(engine, evaluation), TRACE_TOKENS, path)


def retrace(spec: EngineSpec, path: Path) -> None:
    """Writes a profile without counts, whose trace is that of the spec's own selector."""
    assert spec.profile
    evaluation = Profile(spec.profile).evaluation()
    _write(open_engine(spec), NO_COUNTS, evaluation, REPLAYED_TOKENS, path)
