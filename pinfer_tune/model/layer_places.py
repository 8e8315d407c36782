"""Finds one layer's tensors in a file, in the ways that checkpoints and GGUF files share."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pinfer_tune.model.delta_net import DeltaNet
from pinfer_tune.model.latent_attention import LatentAttention
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.places import Place, Shape, fused, head_shapes, layer_shapes, whole
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.streams import BLOCK_NORMS

DELTA_QKV = ("linear_query", "linear_key", "linear_value")


def _own_places(
    model: ModelSpec, prefix: str, shapes: Mapping[str, Shape], find: Callable[[str], str]
) -> dict[str, Place]:
    """With several streams, a block's ordinary norm is made from that of the streams."""
    places = {part: whole(prefix + part, find(part), shape) for part, shape in shapes.items()}
    for block, norm in BLOCK_NORMS.items():
        if model.streams and (source := places.get(f"{block}_streams_norm")):
            places[norm] = replace(source, name=prefix + norm, convert=model.streams.common_weights)
    return places


def head_places(model: ModelSpec, find: Callable[[str], str]) -> Iterable[Place]:
    """Of the tensors between the last layer and the head."""
    return _own_places(model, "", head_shapes(model), find).values()


class LayerPlaces:
    """Each tensor starts with a stored one to itself, and a reader then moves those that do not."""

    def __init__(
        self, model: ModelSpec, layer: int, stored: Container[str], find: Callable[[str], str]
    ) -> None:
        """`find` gives the stored name of one of the engine's tensors, or of a fused module."""
        self.mixer, self._prefix = model.mixers[layer], f"{layer}."
        self._stored, self._find, self._shapes = stored, find, layer_shapes(model, layer)
        self._places = _own_places(model, self._prefix, self._shapes, find)
        # Both formats store these as transformers does.
        if isinstance(self.mixer, DeltaNet):
            self._by_channel("linear_convolution", self.mixer.taps)
        if ngrams := model.ngrams.get(layer):
            self._by_channel("ngram_convolution", ngrams.taps)
            self.change(TABLE, padded=True)
        scale = np.float32(model.hidden**-0.5)
        self.change("router_norm", convert=lambda weights: weights * scale)

    def _by_channel(self, convolution: str, taps: int) -> None:
        shape = (self[convolution].length // taps, taps)
        self.change(convolution, shape=shape, convert=lambda x: x.reshape(shape).T.ravel())

    def __getitem__(self, part: str) -> Place:
        return self._places[part]

    def __contains__(self, part: str) -> bool:
        return part in self._places

    def items(self) -> Iterable[tuple[str, Place]]:
        return list(self._places.items())

    def change(self, part: str, **changes: Any) -> None:
        """If the layer has this part."""
        if part in self._places:
            self._places[part] = replace(self._places[part], **changes)

    def fuse(
        self,
        module: str,
        parts: Iterable[str],
        groups: int = 1,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        """If the file has this module, those parts lie in it, and so do any biases of theirs.

        `shapes` has a stored part's shape, where it is not the engine's.
        """
        for ending in ("", "_bias"):
            names = [part + ending for part in parts]
            if all(map(self.__contains__, names)) and self._find(module + ending) in self._stored:
                own = {name: (shapes or {}).get(name, self._shapes[name]) for name in names}
                for place in fused(self._find(module + ending), own, groups):
                    self._places[place.name] = replace(place, name=self._prefix + place.name)

    def fuse_grouped_delta_net(self, qkvz: str, rates: str) -> None:
        """Qwen3-Next's two modules, which go through the key heads one by one."""
        if isinstance(self.mixer, DeltaNet):
            self.fuse(qkvz, (*DELTA_QKV, "linear_gate"), self.mixer.key_heads)
            self.fuse(rates, ("linear_strength", "linear_decay"), self.mixer.key_heads)

    def fuse_keys_and_values(self, module: str) -> None:
        """One matrix expands the latent vector into each head's key and then its value."""
        if isinstance(mixer := self.mixer, LatentAttention) and self._find(module) in self._stored:
            keys = {"key_up": (mixer.heads * mixer.plain_dim, mixer.rank)}
            self.fuse(module, ("key_up", "value_up"), mixer.heads, keys)
            self.change("key_up", run=0, transposed_rows=mixer.plain_dim + mixer.value_dim)
