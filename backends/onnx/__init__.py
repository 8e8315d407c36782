"""Pinned clusters as static graphs for ONNX Runtime, whose providers reach NPUs."""

from dataclasses import replace
from importlib.util import find_spec

from pinfer_tune.backends.onnx.sizes import BATCH, GRAPH_BYTES, graph_neurons

from pinfer_tune.hooks.backend import EVERYTHING
from pinfer_tune.plugin import ClusterCompute, InputError, Layout, Processor, hookimpl


class OnnxBackend:
    name = "onnx"
    capabilities = replace(
        EVERYTHING, activations=("silu", "relu", "gelu", "drelu"), pinned_only=True, floors=False
    )

    def unavailable(self) -> str | None:
        if missing := [name for name in ("onnxruntime", "onnx") if not find_spec(name)]:
            return f"{missing[0]} is missing; install pinfer-tune's onnx extra"
        try:
            self.processor()
        except (ImportError, InputError) as error:
            return str(error)
        return None

    def processor(self) -> Processor:
        from pinfer_tune.backends.onnx.providers import chosen_provider

        return chosen_provider()[1]

    def describe(self) -> str:
        return str(self.processor())

    def neuron_bytes(self, layout: Layout) -> float:
        """One copy in single precision; on an NPU, one in half precision for each shape."""
        return 4 * layout.hidden * (2 + layout.gated) + GRAPH_BYTES / graph_neurons(layout)

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        """Most of it is for unpacking one graph's weights."""
        neurons = graph_neurons(layout)
        unpacking = 3 * self.neuron_bytes(layout) * neurons
        return int(unpacking) + 16 * (max_tokens + BATCH) * (layout.hidden + 4 * neurons)

    def open(self, layout: Layout, max_tokens: int, threads: int) -> ClusterCompute:
        from pinfer_tune.backends.onnx.compute import Compute

        return Compute(layout, max_tokens)


@hookimpl
def pinfer_tune_backends() -> list[OnnxBackend]:
    return [OnnxBackend()]
