"""NVIDIA's GPUs from Pascal on, through their driver and NVRTC. No toolkit is needed."""

from pinfer_tune.backends.gpu.backend import GpuBackend, capabilities_of
from pinfer_tune.backends.gpu.device import Device

from pinfer_tune.plugin import Processor, hookimpl


class CudaBackend(GpuBackend):
    name = "cuda"
    capabilities = capabilities_of(name, work_group_sizes=(128, 256, 512))

    def processor(self) -> Processor:
        from pinfer_tune.backends.cuda.card import chosen_card

        return chosen_card().processor

    def device(self) -> Device:
        from pinfer_tune.backends.cuda.driver import opened_device

        return opened_device()

    def free_bytes(self) -> int | None:
        from pinfer_tune.backends.cuda.driver import opened_device

        return opened_device().free_bytes()


@hookimpl
def pinfer_tune_backends() -> list[CudaBackend]:
    return [CudaBackend()]


@hookimpl
def pinfer_tune_hosts() -> list[CudaBackend]:
    return [CudaBackend()]
