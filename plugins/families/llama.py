"""Llama, and ProSparse, which is a Llama with FATReLU."""

from pinfer_tune.plugin import Family, GgufFormat, common_defaults

_DEFAULTS = common_defaults() | {"attention_bias": False}
# Mistral is stored as a Llama too, and its config has the more keys.
_GGUF = GgufFormat("llama", paired_rows=True, ignores_windows=True, config_family="mistral")

FAMILIES = [
    Family("llama", _DEFAULTS, gguf=_GGUF),
    Family("sparsellama", _DEFAULTS, gguf="llama"),
]
