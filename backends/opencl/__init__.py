"""Cluster compute on a GPU, through OpenCL 1.2. The driver is loaded only when it is needed."""

from importlib.util import find_spec

from pinfer_tune.backends.opencl.geometry import WORK_GROUP_SIZES, Geometry

from pinfer_tune.plugin import Capabilities, ClusterCompute, InputError, Layout, Processor, hookimpl


class OpenclBackend:
    name = "opencl"
    capabilities = Capabilities(
        activations=("silu", "relu", "gelu", "drelu"),
        biases=True,
        floors=True,
        work_group_sizes=WORK_GROUP_SIZES,
    )

    def unavailable(self) -> str | None:
        if not find_spec("pyopencl"):
            return "pyopencl is missing; install pinfer-tune's opencl extra"
        try:
            self.processor()
        except (ImportError, InputError) as error:
            return str(error)
        return None

    def processor(self) -> Processor:
        from pinfer_tune.backends.opencl.device import chosen_device, processor_of

        return processor_of(chosen_device())

    def describe(self) -> str:
        return str(self.processor())

    def neuron_bytes(self, layout: Layout) -> float:
        return layout.record_bytes / layout.record_neurons

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        return Geometry(layout, max_tokens).scratch_bytes

    def open(self, layout: Layout, max_tokens: int, threads: int) -> ClusterCompute:
        from pinfer_tune.backends.opencl.compute import Compute

        return Compute(Geometry(layout, max_tokens), threads)


@hookimpl
def pinfer_tune_backends() -> list[OpenclBackend]:
    return [OpenclBackend()]
