# The compiled module. csrc/pinfer.h declares what `lib` holds.
from typing import Any

ffi: Any
lib: Any
