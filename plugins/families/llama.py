"""Llama, and ProSparse, which is a Llama with FATReLU."""

from pinfer_tune.plugin import Family, GgufFormat, common_defaults

_DEFAULTS = common_defaults() | {"attention_bias": False}

FAMILIES = [
    # Mistral is stored as a Llama too, and its config has the more keys.
    Family("llama", _DEFAULTS, gguf=GgufFormat("llama", paired_rows=True, config_family="mistral")),
    Family("sparsellama", _DEFAULTS, gguf="llama"),
]
