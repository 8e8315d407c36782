"""Small models with random weights. Between them, they have all that a host must compute."""

import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models

from pinfer_tune.measure.checking import random_blocks
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.delta_net import DeltaNet
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.latent_attention import LatentAttention
from pinfer_tune.model.spec import Activation, LayerSpec, ModelSpec, Transformer
from pinfer_tune.model.weight_types import WEIGHT_TYPES, Blocks, Floats, Quant, dequantise
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.store.store import Store
from pinfer_tune.system.memo import digest
from pinfer_tune.system.progress import Reporter

VOCAB, CONTEXT = 203, 1280


def _attention(heads: int, kv_heads: int, size: int, turned: int) -> Attention:
    frequencies = tuple((1e4 ** -(np.arange(turned) / turned)).tolist()) if turned else ()
    return Attention(heads, kv_heads, size, frequencies, size**-0.5)


def _model(
    name: str, hidden: int, *layers: LayerSpec, activation: Activation = "silu"
) -> ModelSpec:
    shape = Transformer(VOCAB, 1e-5, tied_head=False, trained_context=CONTEXT)
    return ModelSpec(name, layers, hidden, activation, transformer=shape, synthetic=True)


def _hybrid() -> ModelSpec:
    """As Qwen3.5's mixtures. Its sizes are whole blocks of any type."""
    ffn = Ffn(256, 6, 2, shared_neurons=256, shared_output_gate=True)
    linear = LayerSpec(DeltaNet(2, 4, 32, 64, 4), ffn)
    full = replace(_attention(4, 2, 64, 8), qk_norm="head", output_gate=True)
    return _model("hybrid", 256, linear, LayerSpec(full, ffn), linear)


def _windowed() -> ModelSpec:
    """As gpt-oss."""
    full = replace(_attention(6, 2, 24, 12), qkv_bias=True, out_bias=True, sinks=True)
    mixers = replace(full, window=11, rotary_scale=1.2), full
    layers = (LayerSpec(one, Ffn(70, 5, 3, expert_biases=True)) for one in mixers)
    return _model("windowed", 76, *layers, activation="clamped_swiglu")


def _normed() -> ModelSpec:
    """As Gemma 4."""
    local = replace(_attention(2, 2, 16, 8), qk_norm="head", value_norm=True, window=300)
    full = replace(_attention(2, 1, 264, 9), qk_norm="head", value_norm=True, keys_as_values=True)
    ffn = Ffn(45, 4, 2, shared_neurons=50, separate_norms=True)
    layers = (LayerSpec(one, ffn, output_norms=True, layer_scale=True) for one in (local, full))
    model = _model("normed", 1030, *layers, activation="gelu")
    return model.with_transformer(tied_head=True, embedding_scale=9, logit_cap=3, logit_scale=0.7)


def _dense() -> ModelSpec:
    """As OPT."""
    layer = LayerSpec(replace(_attention(3, 3, 16, 0), qkv_bias=True, out_bias=True), Ffn(150))
    model = replace(_model("dense", 50, layer, layer), activation="relu", gated=False, biased=True)
    return model.with_transformer(layer_norm=True, learned_positions=True)


def _grouped() -> ModelSpec:
    """As DeepSeek-V3, with a mixer of each other kind."""
    routed = Ffn(
        64, 8, 3, False, 40, sigmoid_router=True, routed_scale=1.5, groups=4, chosen_groups=2
    )
    whole = replace(_attention(4, 2, 16, 8), qk_norm="whole", original_context=16, query_growth=0.2)
    layers = (
        LayerSpec(whole, Ffn(200)),
        LayerSpec(LatentAttention(2, 16, 0, 8, 8, (1, 0.3, 0.1, 0.03), 0.25), routed),
        LayerSpec(
            DeltaNet(2, 6, 8, 16, 3, tiled_heads=True, sigmoid_gate=True), Ffn(64, 8, 2, False)
        ),
    )
    return _model("grouped", 96, *layers).with_transformer(residual_scale=0.6)


MODELS = {model.name: model for model in (_hybrid(), _windowed(), _normed(), _dense(), _grouped())}


@dataclass(frozen=True)
class _RandomWeights:
    model: ModelSpec
    quants: tuple[Quant, ...]

    @property
    def identity(self) -> str:
        return digest(repr(self))

    def quant_of(self, name: str) -> Quant:
        """All the experts of a layer have the same."""
        layer, *_, part = f"{name}.{name}".split(".")
        return self.quants[zlib.crc32(f"{layer}.{part}".encode()) % len(self.quants)]

    def _shape(self, name: str) -> tuple[int, int] | None:
        model, (layer, *_, part) = self.model, f"{name}.{name}".split(".")
        if name in ("embedding", "head"):
            return VOCAB, model.hidden
        if not layer.isdigit():
            return None
        return (model.layer_matrices(int(layer)) | model.expert_matrices(int(layer))).get(part)

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        if not (shape := self._shape(name)) or quant != self.quant_of(name):
            return None
        width = WEIGHT_TYPES[quant].block_cols
        whole = _random_matrix(name, quant, *shape)
        return whole[rows.start : rows.stop, cols.start // width : -(-cols.stop // width)]

    def read(self, name: str, rows: range, cols: range) -> Floats:
        quant, part = self.quant_of(name), name.rpartition(".")[2]
        if shape := self._shape(name):
            values = dequantise(_random_matrix(name, quant, *shape), quant)
        else:
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            values = rng.standard_normal((rows.stop, cols.stop), np.float32) / np.float32(4)
            if part.endswith(("norm", "scale", "scales")):
                values += 1
            elif part == "linear_rates":
                values = -np.abs(values)
        return values[rows.start : rows.stop, cols.start : cols.stop]


@cache
def _random_matrix(name: str, quant: Quant, rows: int, cols: int) -> Blocks:
    """Each block adds less than the residual holds, so that a rounding error does not grow."""
    gain = 0.5 if name.endswith(("out", "down")) else 1
    size = 1 if name == "embedding" else gain * cols**-0.5
    return random_blocks(np.random.default_rng(zlib.crc32(name.encode())), quant, rows, cols, size)


def random_store(root: Path, model: ModelSpec, quants: tuple[Quant, ...]) -> Store:
    """Each matrix has one of these types."""
    weights, tokenizer = _RandomWeights(model, quants), root / "tokenizer.json"
    Tokenizer(models.WordLevel({str(i): i for i in range(VOCAB)}, "0")).save(str(tokenizer))
    names = ["embedding", "head"]
    for layer in range(len(model.layers)):
        parts = model.layer_matrices(layer) | model.expert_matrices(layer)
        names += (f"{layer}.{part}" for part in parts)
    own = {name: weights.quant_of(name) for name in names}
    description = Description(model.name, model, tokenizer, own_quants=own)
    packing = Packing(model, "own", "tile", own_quants=own)
    return ensure_store(root, description, weights, packing, Reporter())
