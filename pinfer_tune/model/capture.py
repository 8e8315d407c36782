"""Records a torch model's FFN weights and inputs as a replay.

FFNs are found by what they compute, since their names differ in every architecture: a linear
layer is an FFN's last if its input is an activation of the one or two before it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from pinfer_tune.model.activations import activate, activate_up
from pinfer_tune.model.replay import (
    INPUTS_FILE,
    MIN_TOKENS,
    ReplayInfo,
    check_unused,
    layer_file,
    new_replay,
)
from pinfer_tune.model.spec import Activation
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError

Batch = Mapping[str, Any]

_SAMPLE_ROWS = 8
_UNGATED: tuple[Activation, ...] = ("relu", "silu", "gelu")
_GATED: tuple[Activation, ...] = (*_UNGATED, "drelu")
_TOLERANCE = 0.02  # bfloat16 rounds by a quarter of this, and two activations differ by far more


@dataclass(frozen=True)
class _Call:
    """A linear layer, with the first rows of its input and of its output."""

    name: str
    weight: Any  # [outputs, inputs]
    bias: Any
    inputs: Floats
    outputs: Floats

    def halves(self) -> list["_Call"]:
        """Some models hold gate and up in one matrix."""
        middle = len(self.weight) // 2
        return [
            replace(self, weight=self.weight[part], outputs=self.outputs[:, part])
            for part in (slice(middle), slice(middle, None))
        ]


@dataclass(frozen=True)
class _Ffn:
    activation: Activation
    first: _Call  # the gate, or without one, up
    second: _Call | None
    down: _Call

    def mismatch(self) -> float:
        values = activate(self.activation, self.first.outputs)
        if self.second:
            values = values * activate_up(self.activation, self.second.outputs)
        return float(np.linalg.norm(values - self.down.inputs) / (np.linalg.norm(values) + 1e-30))

    @property
    def kind(self) -> dict[str, Any]:
        neurons, hidden = self.first.weight.shape
        biased = self.first.bias is not None or self.down.bias is not None
        shape = {"hidden": hidden, "neurons": neurons, "gated": bool(self.second)}
        return shape | {"activation": self.activation, "biased": biased}

    def tensors(self) -> dict[str, Any]:
        tensors = {"up": (self.second or self.first).weight, "down": self.down.weight}
        if self.second:
            tensors["gate"] = self.first.weight
        for name, call in (("gate_bias", self.first), ("down_bias", self.down)):
            if self.kind["biased"]:
                tensors[name] = torch.zeros(len(call.weight)) if call.bias is None else call.bias
        return {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}


def _candidates(before: list[_Call], down: _Call) -> Iterator[_Ffn]:
    def feeds(call: _Call) -> bool:
        return call.outputs.shape == down.inputs.shape and call.weight.shape[1] == len(down.weight)

    if feeds(before[-1]):
        yield from (_Ffn(kind, before[-1], None, down) for kind in _UNGATED)
    for pair in (before[-2:], before[-1].halves()):
        fits = len(pair) == 2 and all(map(feeds, pair))
        if fits and np.array_equal(pair[0].inputs, pair[1].inputs) and pair[1].bias is None:
            for (gate, up), kind in product((pair, pair[::-1]), _GATED):
                yield _Ffn(kind, gate, up, down)


@contextmanager
def _with_hooks(model: Any, hooks: Mapping[str, Callable[..., None]]) -> Iterator[None]:
    modules = dict(model.named_modules())
    modes = {module: module.training for module in modules.values()}
    handles = [modules[name].register_forward_hook(hook) for name, hook in hooks.items()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for handle in handles:
            handle.remove()
        for module, training in modes.items():
            module.training = training


def _find_ffns(model: Any, batch: Batch) -> list[_Ffn]:
    calls: list[_Call] = []

    def note(name: str, module: Any, inputs: tuple[Any, ...], outputs: Any) -> None:
        weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
        rows = (t.reshape(-1, t.shape[-1])[:_SAMPLE_ROWS] for t in (inputs[0], outputs))
        samples = (t.float().cpu().numpy().copy() for t in rows)
        calls.append(_Call(name, weight, module.bias, *samples))

    linear = (
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's
        if "experts" not in name.split(".")  # each sees only some of the tokens
    )
    with _with_hooks(model, {name: partial(note, name) for name in linear}):
        model(**batch)
    kinds: dict[str, dict[str, _Ffn]] = {}
    for index in range(1, len(calls)):
        best = min(_candidates(calls[:index], calls[index]), key=_Ffn.mismatch, default=None)
        if best and best.mismatch() < _TOLERANCE:
            kinds.setdefault(str(best.kind), {})[best.first.name] = best
    if not kinds:
        raise InputError(
            "found no FFN to record: it must be linear layers around a ReLU, SiLU or GELU, "
            "with no bias on the up of a gated one, and not a routed expert"
        )
    return list(max(kinds.values(), key=len).values())


def _record_inputs(model: Any, ffns: list[_Ffn], batches: Iterable[Batch], max_tokens: int) -> Any:
    """[tokens, layers * hidden]"""
    seen: dict[str, list[Any]] = {ffn.first.name: [] for ffn in ffns}
    tokens, mask = 0, None

    def keep(name: str, _: Any, inputs: tuple[Any, ...], __: Any) -> None:
        x = inputs[0].reshape(-1, inputs[0].shape[-1])
        x = x[mask.bool().ravel()] if mask is not None and mask.numel() == len(x) else x
        seen[name].append(x.to("cpu", torch.float16, copy=True))

    with _with_hooks(model, {name: partial(keep, name) for name in seen}):
        for batch in batches:
            mask = batch.get("attention_mask")
            model(**batch)
            tokens = min(max_tokens, *(sum(map(len, parts)) for parts in seen.values()))
            if tokens == max_tokens:
                break
    if tokens < MIN_TOKENS:
        raise InputError(f"a replay needs {MIN_TOKENS} tokens or more, and this has {tokens}")
    return torch.cat([torch.cat(parts)[:tokens] for parts in seen.values()], dim=1)


def capture(model: Any, batches: Iterable[Batch], out: Path, max_tokens: int) -> None:
    check_unused(out)
    rest = iter(batches)
    if not isinstance(first := next(rest, None), Mapping):
        raise InputError("give a list of batches, each a mapping of the model's arguments")
    config = getattr(model, "config", None)
    feeds_decoder = "decoder_input_ids" in first or "labels" in first
    if getattr(config, "is_encoder_decoder", False) and not feeds_decoder:
        model = model.get_encoder()
    ffns = _find_ffns(model, first)
    inputs = _record_inputs(model, ffns, chain([first], rest), max_tokens)
    info = ReplayInfo(
        model=getattr(config, "name_or_path", None) or type(model).__name__,
        layers=[ffn.down.name for ffn in ffns],
        tokens=len(inputs),
        **ffns[0].kind,
    )
    with new_replay(out, info) as folder:
        save_file({"inputs": inputs}, folder / INPUTS_FILE)
        for layer, ffn in enumerate(ffns):
            save_file(ffn.tensors(), folder / layer_file(layer))
