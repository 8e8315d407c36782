"""The tensors of a model in PowerInfer's format. Each is read only when it is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.powerinfer.calibrate import Calibrated, PredictorFile
from pinfer_tune.plugins.powerinfer.container import Tensor, size_bytes
from pinfer_tune.plugins.powerinfer.describe import (
    OPT_FIRST_POSITION,
    OPT_POSITIONS,
    padded_neurons,
)
from pinfer_tune.plugins.powerinfer.forward import slabs
from pinfer_tune.plugins.powerinfer.predictor import Predictor

from pinfer_tune.model.weight_types import BLOCK, Bytes, Floats, Precision, Quant, quantise
from pinfer_tune.sparsity.sample import LayerWeights
from pinfer_tune.store.store import Store

Part = Literal["gate", "up", "down"]
Parts = Iterator[NDArray[Any]]

_NAMES = {
    "embedding": "token_embd", "positions": "position_embd", "head": "output",
    "norm": "output_norm", "attention_norm": "attn_norm", "ffn_norm": "ffn_norm",
    "query": "attn_q", "key": "attn_k", "value": "attn_v", "out": "attn_output",
    "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down_t", "fc1": "fc1", "fc2": "fc2",
}  # fmt: skip
_NEVER_ON_GPU = ("token_embd", "position_embd")
_BY_NEURON = ("ffn_gate", "ffn_up", "ffn_down_t")


def _powerinfer_name(name: str) -> str:
    layer, _, part = name.replace("gate_bias", "up_bias").rpartition(".")  # an OPT's up is its gate
    ending = "bias" if part.endswith("_bias") else "weight"
    module = _NAMES[part.removesuffix("_bias")]
    return f"blk.{layer}.{module}.{ending}" if layer else f"{module}.{ending}"


def _precision(quant: Quant | str, hidden: int) -> Precision:
    """The store's type if PowerInfer can run it, or f16. Its kernels take blocks in pairs."""
    if hidden % (2 * BLOCK) == 0 and quant in ("q8_0", "q4_0"):
        return "q8_0" if quant == "q8_0" else "q4_0"
    return "f16"


def _encode_rows(values: Floats, precision: Precision) -> Bytes:
    """Values that were read from blocks of this type give the same blocks again."""
    if precision == "f16":
        return np.ascontiguousarray(values, np.float16).view(np.uint8)
    return quantise(values, precision).reshape(len(values), -1)


@dataclass(frozen=True)
class FfnTypes:
    precisions: dict[Part, Precision]
    hidden: int

    @classmethod
    def of(cls, store: Store) -> Self:
        model, layouts = store.architecture, set(store.packing.layouts)
        inward = _precision(store.layout.quant, model.hidden) if len(layouts) == 1 else "f16"
        # Its down is F16 or Q4_0. Transposing a tile's blocks would quantise them a second time.
        down: Precision = "q4_0" if inward == "q4_0" and store.layout.record == "neuron" else "f16"
        gate: dict[Part, Precision] = {"gate": inward} if model.gated else {}
        return cls({**gate, "up": inward, "down": down}, model.hidden)

    @property
    def predictor(self) -> Precision:
        """In a quantised layer, an F16 predictor would cost about as much as it saves."""
        return "f16" if self.precisions["up"] == "f16" else "q8_0"

    def row_bytes(self, part: Part) -> int:
        return size_bytes(self.precisions[part], self.hidden)

    @property
    def neuron_bytes(self) -> int:
        return sum(map(self.row_bytes, self.precisions))


class ModelTensors:
    def __init__(self, store: Store, predictors: PredictorFile, calibrated: Calibrated) -> None:
        assert store.architecture.transformer
        self._store, self._predictors, self._cuts = store, predictors, calibrated.cuts
        self._model, self._shape = store.architecture, store.architecture.transformer
        self._width, self._ffn = padded_neurons(store.architecture), FfnTypes.of(store)

    def _vector(self, name: str, length: int) -> Tensor:
        def parts() -> Parts:
            values = self._store.read(name)[0]
            yield np.pad(values, (0, length - len(values)))

        return Tensor(_powerinfer_name(name), "f32", (length,), parts)

    def _matrix(self, name: str, rows: int, *, rotary: bool = False) -> Tensor:
        hidden, head_dim = self._model.hidden, self._model.attentions[0].head_dim
        stored = "head" if name == "embedding" and self._shape.tied_head else name
        precision = _precision(self._store.packing.quant_of(stored), hidden)

        def parts() -> Parts:
            for slab in slabs(self._store, name):
                if rotary:  # PowerInfer's RoPE pairs neighbouring rows, ours a head's two halves
                    slab = slab.reshape(-1, 2, head_dim // 2, hidden).swapaxes(1, 2)
                yield _encode_rows(slab.reshape(-1, hidden), precision)

        return Tensor(_powerinfer_name(name), precision, (rows, hidden), parts)

    def _positions(self) -> Tensor:
        shape = (OPT_FIRST_POSITION + OPT_POSITIONS, self._model.hidden)

        def parts() -> Parts:
            table = self._store.read("positions")[:OPT_POSITIONS]
            yield np.pad(table, ((OPT_FIRST_POSITION, OPT_POSITIONS - len(table)), (0, 0)))

        return Tensor(_powerinfer_name("positions"), "f16", shape, parts)

    def _neurons(self, layer: int, part: Part) -> Parts:
        rows = np.zeros((self._width, self._ffn.row_bytes(part)), np.uint8)
        for ids, neurons in LayerWeights(self._store, layer).slabs(0):
            rows[ids] = _encode_rows(getattr(neurons, part), self._ffn.precisions[part])
        yield rows

    def _predictor(self, layer: int) -> Iterator[Tensor]:
        cut, model, precision = self._cuts[layer], self._model, self._ffn.predictor
        idle = Predictor.keeping_all(model.hidden)
        rank = 2 * (len(idle.directions) if cut is None else self._predictors.ranks[layer])

        def parts(index: int) -> Parts:
            predictor = idle if cut is None else self._predictors.get(layer)
            matrices = predictor.matrices(cut or 0, model.main_ffn.neurons, self._width)
            yield _encode_rows(matrices[index], precision)

        for index, shape in enumerate([(rank, model.hidden), (self._width, rank)]):
            name = _powerinfer_name(f"{layer}.fc{index + 1}")
            yield Tensor(name, precision, shape, partial(parts, index))

    def _layer(self, layer: int) -> Iterator[Tensor]:
        model = self._model
        for name, length in model.layer_vectors(layer).items():
            yield self._vector(f"{layer}.{name}", self._width if name == "gate_bias" else length)
        for name, (rows, _) in model.layer_matrices(layer).items():
            rotary = name in ("query", "key") and not self._shape.learned_positions
            yield self._matrix(f"{layer}.{name}", rows, rotary=rotary)
        yield from self._predictor(layer)
        for part, precision in self._ffn.precisions.items():
            parts = partial(self._neurons, layer, part)
            yield Tensor(
                _powerinfer_name(f"{layer}.{part}"), precision, (self._width, model.hidden), parts
            )

    def __iter__(self) -> Iterator[Tensor]:
        yield self._matrix("embedding", self._shape.vocab)
        yield self._vector("norm", self._model.hidden)
        if self._shape.learned_positions:
            yield self._vector("norm_bias", self._model.hidden)
            yield self._positions()
        else:
            yield self._matrix("head", self._shape.vocab)
        for layer in range(len(self._model.layers)):
            yield from self._layer(layer)


def dense_vram_bytes(tensors: list[Tensor]) -> int:
    """The size of the tensors that PowerInfer moves to the GPU before any neuron."""
    others = {*_NEVER_ON_GPU, *_BY_NEURON}
    return sum(tensor.size_bytes for tensor in tensors if tensor.name.split(".")[-2] not in others)
