"""What sharing a layer with an accelerator is worth, and so where to start."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.cost.rates import Compute, Doubles
from pinfer_tune.engine.accelerator.placement import Placement
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.trace import Trace
from pinfer_tune.model.records import Layout

_HANDOVER_S = 1e-4  # the scheduler's own work for a layer, with waking a thread and being woken
_EVEN_WITHOUT_WORK = 0.5


def unit_seconds(compute: Compute, layouts: Sequence[Layout], trace: Trace) -> Doubles:
    """[layers]: for one of the trace's units, beside the cost of the call."""
    neuron_s = partial(compute.neuron_s, uses=trace.sharing, scattered=trace.width == 1)
    return np.array([trace.unit_neurons(layout) * neuron_s(layout) for layout in layouts])


@dataclass(frozen=True)
class Sharing:
    """An accelerator's rates, and the share of each layer that it must take and that it can."""

    device: Compute
    least: Doubles
    most: Doubles

    def even(self, cpu_s: Any, device_s: Any) -> Any:
        """The share at which both finish together, given what all of it takes each."""
        share = (cpu_s - self.device.call_s) / np.maximum(cpu_s + device_s, 1e-12)
        return np.clip(share, 0, 1)

    def seconds(self, cpu_s: Doubles, device_s: Doubles, split: float | None = None) -> Doubles:
        """Without a split, it is the best one."""
        share = np.clip(
            self.even(cpu_s, device_s) if split is None else split, self.least, self.most
        )
        both_s = np.maximum(self.device.call_s + share * device_s, (1 - share) * cpu_s)
        return np.where(share > 0, both_s + _HANDOVER_S, cpu_s)


@dataclass(frozen=True)
class Tiers:
    """A whole token on an accelerator. Each array is by layer."""

    device: Compute
    copy_byte_s: float
    resident: Doubles  # the share of the work whose clusters it holds
    cpu_mixers: NDArray[np.bool_]
    cpu_layers: NDArray[np.bool_]

    def seconds(
        self, cpu_s: Doubles, device_s: Doubles, size_bytes: Doubles, split: float | None = None
    ) -> Doubles:
        """From what all of a layer's clusters take each side. Without a split, it is the best."""
        missed, sent_s = 1 - self.resident, np.maximum(size_bytes * self.copy_byte_s, device_s)
        share = cpu_s / np.maximum(cpu_s + sent_s, 1e-12) if split is None else split
        share = np.where(self.cpu_layers, 0, share)
        on_device_s = self.resident * device_s + missed * share * sent_s
        seconds: Doubles = np.maximum(on_device_s, missed * (1 - share) * cpu_s)
        return seconds + _HANDOVER_S * (missed > 0)


@dataclass(frozen=True)
class Planner:
    clustering: Clustering
    ranking: Ranking
    trace: Trace
    cpu: Compute
    device: Compute

    def _layer_seconds(self, trace: Trace) -> tuple[Doubles, Doubles]:
        """[layers]: a step's clusters, on the CPU alone and on the accelerator alone."""
        units, layouts = trace.spans[:, :, 0, 1].mean(axis=0), self.clustering.layouts
        cpu_s, device_s = (unit_seconds(one, layouts, trace) for one in (self.cpu, self.device))
        return units * cpu_s, units * device_s

    def split(self, chunk_size: int = 1) -> float:
        trace = self.trace.chunked(chunk_size) if chunk_size > 1 else self.trace
        cpu_s, device_s = (seconds.mean() for seconds in self._layer_seconds(trace))
        sharing = Sharing(self.device, np.zeros(1), np.ones(1))
        return round(float(sharing.even(cpu_s, device_s)), 2) if cpu_s else _EVEN_WITHOUT_WORK

    def miss_split(self, copy_byte_s: float, chunk_size: int = 1) -> float:
        """The share of the misses that is worth copying, in a whole token on the device."""
        layout = max(self.clustering.layouts, key=lambda one: one.experts)
        uses = self.trace.chunked(chunk_size).sharing if chunk_size > 1 else 1
        cpu_s, copy_s = (
            self.cpu.neuron_s(layout, uses),
            copy_byte_s * layout.layer_bytes / layout.neurons,
        )
        return round(cpu_s / (cpu_s + copy_s), 2)

    def cpu_layers(self, params: Params, read_byte_s: float = 0) -> tuple[int, ...] | None:
        """Gives up the layer that loses most, until every other gains. None if none gains.

        `read_byte_s` is what storage would cost the CPU for each byte that the device holds.
        """
        (cpu_s, device_s), left = self._layer_seconds(self.trace), list[int]()
        layouts = self.clustering.layouts
        unit_bytes = [self.trace.unit_neurons(x) * x.layer_bytes / x.neurons for x in layouts]
        read_s = self.trace.spans[:, :, 0, 1].mean(axis=0) * unit_bytes * read_byte_s
        while True:
            tried = params.model_copy(update={"cpu_layers": tuple(left)})
            placement = Placement(self.clustering, self.ranking, tried)
            least, most = placement.shares(self.clustering.count)
            if not most.any():
                return None
            gains = (
                cpu_s + least * read_s - Sharing(self.device, least, most).seconds(cpu_s, device_s)
            )
            worst = int(np.where(most > 0, gains, np.inf).argmin())
            if gains[worst] > 0:
                return tuple(sorted(left))
            left.append(worst)
