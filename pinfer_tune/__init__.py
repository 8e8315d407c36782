"""Tune and run language models that are larger than the device's memory.

The names here are the public Python API. The plugin interface is in `pinfer_tune.plugin`.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Comparison", "InputError", "Model", "RunError", "Setup", "Token", "Tuned", "capture",
    "compare", "load", "tune",
]  # fmt: skip

if TYPE_CHECKING:
    from pinfer_tune.api import Model, Token, capture, compare, load, tune
    from pinfer_tune.deploy.options import Setup
    from pinfer_tune.gate.result import Comparison
    from pinfer_tune.results.tuned import Tuned
    from pinfer_tune.system.errors import InputError, RunError
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that the command can catch a Ctrl-C while it starts."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("pinfer_tune.api"), name)
