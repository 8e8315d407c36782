"""The FFN layers: select, request, and compute clusters as they arrive."""

from collections.abc import Callable, Sequence
from functools import partial

from pinfer_tune.engine.compute import ClusterCompute, Task
from pinfer_tune.engine.residency import SLOTS_FULL, Residency
from pinfer_tune.engine.selectors import Selector


def look_ahead(layers: int, depth: int) -> list[Sequence[int]]:
    """The layers to guess while each layer runs. The first also covers the nearer ones."""
    if not depth:
        return [()] * layers
    return [
        range(layer + depth if layer else 1, min(layer + depth + 1, layers))
        for layer in range(layers)
    ]


def _drain(compute: ClusterCompute, task: Task, residency: Residency) -> None:
    """Computes each batch of the requested layer as it arrives."""
    try:
        while count := residency.next():
            if count > 0:
                compute.submit(task, residency.batch[:count])
            elif count == SLOTS_FULL:
                compute.wait()
                residency.release()
            else:
                raise residency.failure()
    finally:
        compute.wait()
    residency.release()


class StreamedFfn:
    def __init__(
        self,
        selector: Selector,
        residency: Residency,
        compute: ClusterCompute,
        task: Task,
        ahead: list[Sequence[int]],
    ) -> None:
        self.selector = selector
        self.residency = residency
        self.task = task
        self._ahead = ahead
        # The native backend has this same loop in C, which spares Python a call for each read.
        self._drain = getattr(compute, "drain_natively", partial(_drain, compute))
        self.after_layer: Callable[[int, int], None] | None = None  # of (layer, tokens)

    def run(self, layer: int, tokens: int) -> None:
        """Adds one layer's output to the task's."""
        selector, residency, task = self.selector, self.residency, self.task
        task.tokens = tokens
        selector.select(layer, tokens)
        residency.request(layer, selector.needed.units)
        if tokens == 1:  # a chunk's compute is long enough to hide its own reads
            for later in self._ahead[layer]:
                selector.guess(later, 1)
                residency.prefetch(later, selector.guessed.units)
        self._drain(task, residency)
        if self.after_layer:
            self.after_layer(layer, tokens)
