"""The FFN layers: select, request, and compute clusters as they arrive."""

from collections.abc import Callable, Sequence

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
        self.compute = compute
        self.task = task
        self._ahead = ahead
        self.after_layer: Callable[[int, int], None] | None = None  # of (layer, tokens)

    def run(self, layer: int, tokens: int) -> None:
        """Adds one layer's output to the task's."""
        selector, residency, compute, task = self.selector, self.residency, self.compute, self.task
        task.tokens = tokens
        selector.select(layer, tokens)
        residency.request(layer, selector.needed.units)
        if tokens == 1:  # a chunk's compute is long enough to hide its own reads
            for later in self._ahead[layer]:
                selector.guess(later, 1)
                residency.prefetch(later, selector.guessed.units)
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
        if self.after_layer:
            self.after_layer(layer, tokens)
