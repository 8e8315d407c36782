"""Tune and run language models that are larger than the device's memory.

The names here are the public Python API. The plugin interface is in `pinfer_tune.plugin`.
"""

from pinfer_tune.api import Model, Token, load, tune
from pinfer_tune.errors import InputError, RunError
from pinfer_tune.tuning.setup import Setup
from pinfer_tune.tuning.tuned import Tuned

__all__ = ["InputError", "Model", "RunError", "Setup", "Token", "Tuned", "load", "tune"]
