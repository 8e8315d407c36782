"""The FFN layers: select, request, and compute clusters as they arrive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pinfer_tune.engine.accelerator.activity import Activity
from pinfer_tune.engine.accelerator.scheduler import Drain, Scheduler
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import SLOTS_FULL, Counters, Residency
from pinfer_tune.engine.selectors import Selector
from pinfer_tune.engine.sequence import Step
from pinfer_tune.hooks.backend import ClusterCompute, Task
from pinfer_tune.hooks.host import Selection
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import DamagedStoreError

# From this many tokens on, nearly every guess is needed by some token. The next layer's guesses are
# then all read, whatever the prefetch knobs say.
_LONG_CHUNK = 128
UNSCORED_CHUNK = 16  # so few tokens say little about which experts decoding will need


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


@dataclass(frozen=True)
class FfnLayer:
    selector: Selector
    compute: ClusterCompute
    task: Task
    run_shared: Callable[[int], None] | None  # computes a shared expert, for so many tokens
    constant: Floats | None  # [hidden]: down's bias, and any stand-in for skipped neurons
    down_biases: Floats | None  # [experts, hidden], where each expert has its own


class StreamedFfn:
    def __init__(
        self,
        residency: Residency,
        layers: list[FfnLayer],
        scheduler: Scheduler | None,
        params: Params,
    ) -> None:
        self.params = params  # those that it was opened with
        self.residency = residency
        self.layers = layers
        self.scheduler = scheduler
        self.activity: Activity | None = scheduler
        # The native backend has this same loop in C, which spares Python a call for each read.
        self._drains: list[Drain] = [
            getattr(layer.compute, "drain_natively", partial(_drain, layer.compute))
            for layer in layers
        ]
        if scheduler:
            self._drains = [
                scheduler.drain(index, layer.compute, self._drains[index], layer.task)
                for index, layer in enumerate(layers)
            ]
        self.needed: Selection | None = None  # by the layer that ran last
        self.after_layer: Callable[[int, Step], None] | None = None
        self._streams = params.hot_neuron_threshold < 1
        self._ahead = look_ahead(len(layers), params.prefetch_depth * self._streams)

    def retune(self, params: Params) -> None:
        self._ahead = look_ahead(len(self.layers), params.prefetch_depth * self._streams)
        self.residency.retune(params)

    def counters(self) -> Counters:
        return self.residency.counters()

    def run(self, index: int, step: Step) -> None:
        """Adds one layer's output to its task's, which starts at 0."""
        layer, tokens = self.layers[index], len(step.tokens)
        try:
            self._stream(index, step)
        except DamagedStoreError as damage:
            # Only this layer runs again, since a recurrent mixer may see each token only once.
            self.residency.recover(damage)
            layer.task.outputs[:tokens] = 0
            self._stream(index, step)
        if layer.constant is not None:
            layer.task.outputs[:tokens] += layer.constant
        if layer.down_biases is not None:
            # Term by term, since a matrix product would round differently for each batch.
            for token, expert in np.argwhere(layer.task.scales[:tokens]).tolist():
                scale = layer.task.scales[token, expert]
                layer.task.outputs[token] += scale * layer.down_biases[expert]
        if self.after_layer:
            self.after_layer(index, step)

    def _stream(self, index: int, step: Step) -> None:
        residency, layer = self.residency, self.layers[index]
        layer.task.tokens = len(step.tokens)
        self.needed = layer.selector.select(step)
        if layer.task.tokens > UNSCORED_CHUNK and self._streams:
            residency.score(index, self.needed.scores, layer.task.tokens, self.needed.width)
        residency.request(index, self.needed.units)
        if step.phase == "decode":
            for later in self._ahead[index]:
                residency.prefetch(later, self.layers[later].selector.guess(step).units)
        elif self._streams and layer.task.tokens >= _LONG_CHUNK and index + 1 < len(self.layers):
            residency.read_ahead(index + 1, self.layers[index + 1].selector.guess(step).units)
        if layer.run_shared:  # while the reads are in flight
            layer.run_shared(layer.task.tokens)
        if self.scheduler:
            self.scheduler.phase = step.phase
        self._drains[index](layer.task, residency)
