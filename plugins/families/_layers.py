"""Which layers are of which kind, as several families' files say it."""

from collections.abc import Sequence
from dataclasses import replace

from pinfer_tune.plugin import InputError, ModelSpec


def marked(
    model: ModelSpec, types: Sequence[str] | None, kind: str, pattern: int | Sequence[bool]
) -> list[bool]:
    """Whether each layer is of this kind.

    Without a list of types, `pattern` says so for each, or says how often a layer is not.
    """
    layers = len(model.layers)
    if types is not None:
        pattern = [one == kind for one in types]
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern != 0 for index in range(layers)]
    if len(pattern) < layers or (types is not None and len(pattern) != layers):
        raise InputError(f"it gives the types of {len(pattern)} layers, and has {layers}")
    return list(pattern[:layers])  # a GGUF goes on to its draft layers


def with_windows(model: ModelSpec, window: int | None, windowed: Sequence[bool]) -> ModelSpec:
    mixers = (
        replace(mixer, window=window or None) if has_window else mixer
        for mixer, has_window in zip(model.attentions, windowed, strict=True)
    )
    return model.with_layers("mixer", mixers).with_transformer(context_limit=None)
