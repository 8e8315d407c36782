"""The code of each kind of mixer: its C form for the native host, and its NumPy twin."""

from pinfer_tune.engine.mixers.attention import NativeAttention, NumpyAttention

NATIVE_MIXERS = {"attention": NativeAttention}
NUMPY_MIXERS = {"attention": NumpyAttention}
