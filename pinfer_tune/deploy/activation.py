"""Catches a GGUF that is run with the wrong activation, which its file has no way to state.

The converter stores a ReLU Llama exactly as it stores a SiLU one. The difference shows in how well
the model predicts a short text: with the wrong activation, far worse than with the right one.
"""

import gc
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.hooks import registry
from pinfer_tune.measure.quality import outputs
from pinfer_tune.model.spec import Activation
from pinfer_tune.store.repair import call_worker
from pinfer_tune.store.store import Store
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import remembered
from pinfer_tune.system.units import GIB

_NAMES: dict[Activation, str] = {
    "silu": "SiLU",
    "relu": "ReLU",
    "drelu": "a ReLU on both gate and up",
    "gelu": "GELU",
}
# What a config says for each that is supported.
_SETTINGS: dict[Activation, str] = {
    "silu": '"hidden_act": "silu"',
    "relu": '"hidden_act": "relu"',
    "drelu": '"model_type": "bamboo", "hidden_act": "relu"',
}

_TEXT_CHARS, _CONTEXT = 300, 128
# The check reads most of a model. Among large mixtures, only Mixtral is known with a ReLU.
_QUICKLY_READ_BYTES = 2 * GIB
_GOOD_LOSS_PER_CHAR = 0.7  # in nats; no other activation is tried for a model that does this well
# Another activation must cut the perplexity by this factor, and by this many standard errors.
_MIN_GAIN, _MIN_STANDARD_ERRORS = 1.5, 3
_MAX_SHARE_OF_GUESSING = 0.85  # of a blind guess's loss, which random weights do not get under


def _losses(spec: EngineSpec, activation: Activation, tokens: list[int]) -> NDArray[np.float64]:
    """The surprise at each token after the first, in nats."""
    gc.collect()  # two engines at once would pass the memory budget
    engine = open_engine(spec, activation=activation)
    losses = []
    for logits, token in zip(outputs(engine, tokens[:-1], "prefill"), tokens[1:], strict=True):
        top = logits.max()
        losses.append(top + np.log(np.exp(logits - top).sum()) - logits[token])
    return np.nan_to_num(np.array(losses, np.float64), nan=1e3, posinf=1e3)


def _is_clearly_better(other: NDArray[np.float64], own: NDArray[np.float64], vocab: int) -> bool:
    gains = own - other
    noise = _MIN_STANDARD_ERRORS * gains.std() / math.sqrt(len(gains))
    has_learnt = other.mean() < _MAX_SHARE_OF_GUESSING * math.log(vocab)
    return bool(has_learnt and gains.mean() > max(math.log(_MIN_GAIN), noise))


def _complaint(spec: EngineSpec) -> str:
    """Empty unless another activation is plainly the model's own."""
    store = Store.open(spec.store)
    model, text = store.architecture, builtin_texts().calibration[:_TEXT_CHARS]
    assert model.transformer
    tokens = store.load_tokenizer().encode(text)
    if len(tokens) < 2:
        return ""
    own = _losses(spec, model.activation, tokens)
    if model.synthetic or own.sum() <= _GOOD_LOSS_PER_CHAR * len(text):
        return ""
    others = {name: _losses(spec, name, tokens) for name in _NAMES if name != model.activation}
    best = min(others, key=lambda name: others[name].mean())
    if not _is_clearly_better(others[best], own, model.transformer.vocab):
        return ""
    before, after = (math.exp(min(losses.mean(), 30)) for losses in (own, others[best]))
    remedy = "That activation is not supported"
    if best in _SETTINGS:
        remedy = (
            "Beside NAME.gguf, put a NAME.config.json that holds the model's own config, "
            f"or just {{{_SETTINGS[best]}}}"
        )
    return (
        f"its activation is {_NAMES[best]}, which a GGUF cannot say: on a sample text its "
        f"perplexity is {after:,.1f} with that, and {before:,.1f} with {_NAMES[model.activation]}. "
        f"{remedy}"
    )


def check_activation(
    model: str, store: Store, context: int, reference: Callable[[int], EngineSpec]
) -> None:
    """Refuses a GGUF that predicts text far better with another activation. Once for each store.

    `reference` gives a lossless engine for the store, with so many tokens of context.
    """
    if store.architecture.activation not in _NAMES or not store.tokenizer or not _is_gguf(model):
        return
    model_spec = store.architecture
    may_be_rectified = model_spec.name == "llama" or not model_spec.main_ffn.top_k
    if not may_be_rectified and store.packing.record_bytes > _QUICKLY_READ_BYTES:
        return
    context = min(context, _CONTEXT)

    def check() -> str:
        return call_worker(partial(_complaint, reference(context)))

    if complaint := remembered(("activation", store.folder.name, context), check):
        raise InputError(f"{model}: {complaint}")


def _is_gguf(model: str) -> bool:
    try:
        return registry.reader(model).name == "gguf"
    except InputError:  # a tuned config runs from its store, whatever became of the model
        return False
