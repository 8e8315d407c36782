"""A GPU as an accelerator and as a host. A subclass adds a driver, and loads it when needed."""

import timeit
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pinfer_tune.backends.gpu.clusters import compute_for
from pinfer_tune.backends.gpu.decoder import GpuDecoder
from pinfer_tune.backends.gpu.device import Device, allocate
from pinfer_tune.backends.gpu.mixers import has_kernels
from pinfer_tune.backends.gpu.products import GROUP, QUANTS
from pinfer_tune.backends.gpu.sizes import needs_of

from pinfer_tune.hooks.backend import EVERYTHING
from pinfer_tune.hooks.device_host import DeviceJob, DeviceNeeds, WeightReader
from pinfer_tune.model.spec import Mixer
from pinfer_tune.plugin import Capabilities, ClusterCompute, InputError, Layout, Processor
from pinfer_tune.system import native
from pinfer_tune.system.units import MIB

_TIMED_COPY_BYTES = 16 * MIB


def capabilities_of(name: str, work_group_sizes: tuple[int, ...]) -> Capabilities:
    return replace(EVERYTHING, quants=QUANTS, host=name, work_group_sizes=work_group_sizes)


class GpuBackend(ABC):
    name: ClassVar[str]
    capabilities: ClassVar[Capabilities]

    @abstractmethod
    def processor(self) -> Processor:
        """Raises InputError where there is no device, and ImportError without the extra."""

    @abstractmethod
    def device(self) -> Device: ...

    @abstractmethod
    def free_bytes(self) -> int | None: ...

    def unavailable(self) -> str | None:
        try:
            self.processor()
        except ModuleNotFoundError as error:
            return f"{error.name} is missing; install pinfer-tune's {self.name} extra"
        except (ImportError, InputError) as error:
            return str(error)
        return None

    def describe(self) -> str:
        return str(self.processor())

    def _group(self, wanted: int) -> int:
        return min(wanted or GROUP, self.device().largest_group)

    def neuron_bytes(self, layout: Layout) -> float:
        return layout.record_bytes / layout.record_neurons

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        return compute_for(layout).scratch_bytes(layout, max_tokens)

    def open(self, layout: Layout, max_tokens: int, threads: int) -> ClusterCompute:
        return compute_for(layout)(self.device(), layout, max_tokens, self._group(threads))

    def has_mixer(self, mixer: Mixer) -> bool:
        return has_kernels(mixer)

    def needs(self, job: DeviceJob) -> DeviceNeeds:
        return needs_of(job)

    def copy_byte_s(self) -> float:
        device, memory = self.device(), native.allocate(np.uint8, _TIMED_COPY_BYTES)
        stream, buffer, lock = device.stream(), allocate(device, memory.nbytes), device.lock(memory)

        def copy() -> None:
            stream.upload(buffer, memory)
            stream.finish()

        seconds = min(timeit.repeat(copy, number=1))
        del lock
        return seconds / memory.nbytes

    def device_decoder(self, job: DeviceJob, weights: WeightReader, group: int) -> GpuDecoder:
        if self.device().largest_group < GROUP:
            raise InputError(
                f"a whole token on {self.name} needs work groups of {GROUP}, which this device "
                "does not have; add --set offload=ffn"
            )
        return GpuDecoder(self.device(), job, weights, self._group(group))
