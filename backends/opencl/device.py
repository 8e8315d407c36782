"""Chooses an OpenCL device, and says what it really is."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import pyopencl as cl

from pinfer_tune.plugin import InputError, Processor

_VARIABLE = "PINFER_TUNE_OPENCL_DEVICE"
_LEAST_GROUP = 64
# These run on the CPU, and can call themselves a GPU or an accelerator.
_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader|basic render|oclgrind|emulat", re.IGNORECASE)
_NO_DRIVER = (
    "no OpenCL driver has a device; install your GPU maker's "
    "(on Debian: nvidia-opencl-icd, mesa-opencl-icd or intel-opencl-icd)"
)


def processor_of(device: Any) -> Processor:
    kind: Literal["gpu", "cpu", "unknown"] = "unknown"
    name = f"{device.name.strip()} ({device.platform.name.strip()} {device.driver_version.strip()})"
    if device.type & cl.device_type.CPU or _SOFTWARE.search(name):
        kind = "cpu"
    elif device.type & cl.device_type.GPU:
        kind = "gpu"
    shares_memory = kind == "cpu" or bool(device.host_unified_memory)
    return Processor(kind, name, device.global_mem_size, shares_memory)


def _devices() -> list[Any]:
    found = []
    with suppress(cl.Error):  # the loader's way of saying that there is none
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    usable = (d for d in found if d.available and d.compiler_available and d.endian_little)
    return [device for device in usable if device.max_work_group_size >= _LEAST_GROUP]


def _preference(device: Any) -> tuple[bool, bool, bool, int]:
    found = processor_of(device)
    return found.kind == "gpu", found.kind != "cpu", not found.shares_memory, device.global_mem_size


@cache
def chosen_device() -> Any:
    """Of the devices that the variable allows, prefers the discrete GPU with the most memory."""
    devices, wanted = _devices(), os.environ.get(_VARIABLE, "").strip().lower()
    if not devices:
        raise InputError(_NO_DRIVER)
    if named := [device for device in devices if wanted in processor_of(device).name.lower()]:
        return max(named, key=_preference)
    names = "; ".join(processor_of(device).name for device in devices)
    raise InputError(f"no device has {_VARIABLE}={wanted!r} in its name; there are: {names}")


def free_bytes(device: Any) -> int | None:
    """Only AMD's driver says. The others refuse an allocation once they are full."""
    if (
        "cl_amd_device_attribute_query" not in device.extensions
        or processor_of(device).kind != "gpu"
    ):
        return None
    return 1024 * int(device.global_free_memory_amd[0])
