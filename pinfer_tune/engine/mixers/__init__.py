"""The code of each kind of mixer: its C form for the native host, and its NumPy twin."""

from collections.abc import Callable
from typing import Any

from pinfer_tune.engine.mixers.attention import NativeAttention, NumpyAttention
from pinfer_tune.engine.mixers.base import NativeMixer, NumpyMixer
from pinfer_tune.engine.mixers.delta_net import NativeDeltaNet, NumpyDeltaNet
from pinfer_tune.engine.mixers.latent_attention import NativeLatentAttention, NumpyLatentAttention

# Each takes its description, the hidden size, the context, and the most tokens in a step.
NATIVE_MIXERS: dict[str, Callable[[Any, int, int, int], NativeMixer]] = {
    "attention": NativeAttention,
    "delta_net": NativeDeltaNet,
    "latent_attention": NativeLatentAttention,
}
NUMPY_MIXERS: dict[str, Callable[[Any, int, int, int], NumpyMixer]] = {
    "attention": NumpyAttention,
    "delta_net": NumpyDeltaNet,
    "latent_attention": NumpyLatentAttention,
}
