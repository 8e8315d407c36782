"""Any maker's GPU, through OpenCL 1.2."""

from pinfer_tune.backends.gpu.backend import GpuBackend, capabilities_of
from pinfer_tune.backends.gpu.device import Device

from pinfer_tune.plugin import Processor, hookimpl


class OpenclBackend(GpuBackend):
    name = "opencl"
    capabilities = capabilities_of(name, work_group_sizes=(64, 128, 256))

    def processor(self) -> Processor:
        from pinfer_tune.backends.opencl.device import chosen_device, processor_of

        return processor_of(chosen_device())

    def device(self) -> Device:
        from pinfer_tune.backends.opencl.driver import opened_device

        return opened_device()

    def free_bytes(self) -> int | None:
        from pinfer_tune.backends.opencl.device import chosen_device, free_bytes

        return free_bytes(chosen_device())


@hookimpl
def pinfer_tune_backends() -> list[OpenclBackend]:
    return [OpenclBackend()]


@hookimpl
def pinfer_tune_hosts() -> list[OpenclBackend]:
    return [OpenclBackend()]
