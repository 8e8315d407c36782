"""Finds the GPU, and says why there is none. CUDA_VISIBLE_DEVICES chooses among several."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver
from pinfer_tune.backends.cuda.compiler import architectures

from pinfer_tune.plugin import InputError, Processor
from pinfer_tune.system.errors import RunError

_LEAST_ARCHITECTURE = 61  # the first with dot products of bytes


def checked(result: tuple[Any, ...]) -> Any:
    """The last value that a call to the driver returned."""
    if result[0]:
        is_full = result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (MemoryError if is_full else RunError)(f"the GPU's driver reports {result[0].name}")
    return result[-1]


@dataclass(frozen=True)
class Card:
    handle: Any
    architecture: int  # such as 86
    processor: Processor


def _card(index: int) -> Card:
    handle = checked(driver.cuDeviceGet(index))

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(which, handle)))

    name = checked(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
    major, minor = divmod(checked(driver.cuDriverGetVersion()) // 10, 100)
    size, shares_memory = checked(driver.cuDeviceTotalMem(handle)), bool(attribute("INTEGRATED"))
    processor = Processor("gpu", f"{name} (CUDA {major}.{minor})", size, shares_memory)
    version = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    return Card(handle, version, processor)


@cache
def chosen_card() -> Card:
    """The first, which by CUDA's own order is the fastest."""
    try:
        checked(driver.cuInit(0))
    except (RuntimeError, RunError) as error:
        raise InputError("there is no NVIDIA GPU with a working driver") from error
    card = _card(0)
    try:
        least = max(min(architectures()), _LEAST_ARCHITECTURE)
    except RuntimeError as error:
        raise InputError("NVRTC is missing; install pinfer-tune's cuda extra") from error
    if card.architecture < least:
        raise InputError(
            f"{card.processor.name} has compute capability {card.architecture / 10}, and the "
            f"kernels need {least / 10} with this NVRTC"
        )
    return card
