"""The FFN layers of a token on a device: it starts on its hits, while the misses are served."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from time import perf_counter

import numpy as np

from pinfer_tune.engine.accelerator.activity import Activity, Overlap, now_ns
from pinfer_tune.engine.clusters import Ints
from pinfer_tune.engine.device_plan import DevicePlan
from pinfer_tune.engine.ffn import UNSCORED_CHUNK, FfnLayer, StreamedFfn
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import SLOTS_FULL, Counters, Residency
from pinfer_tune.engine.sequence import Step
from pinfer_tune.engine.tiers.memory import DeviceMemory
from pinfer_tune.engine.tiers.one_token import OneToken, PinnedLayer
from pinfer_tune.engine.tiers.share import MissShare
from pinfer_tune.engine.tiers.waves import Waves
from pinfer_tune.hooks.backend import SLOTS, Clusters
from pinfer_tune.hooks.device_host import Choices, DeviceDecoder
from pinfer_tune.hooks.host import Norm, Selection
from pinfer_tune.system.errors import DamagedStoreError

_USES_TO_READ_AHEAD = 4  # of an average expert, in a chunk: nearly every expert is then needed


@dataclass
class _Misses:
    """One layer's. Clusters count within it."""

    layer: int
    left: list[int]  # that the device has yet to be sent, or the CPU to compute
    for_device: set[int]
    kept: dict[int, int]  # the slots of those that the device's cache takes
    is_probe: bool
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])  # the device's, and the CPU's


class TieredFfn(StreamedFfn):
    def __init__(
        self,
        residency: Residency,
        layers: list[FfnLayer],
        params: Params,
        device: tuple[DevicePlan, DeviceDecoder, DeviceMemory],
        norms: list[Norm],
    ) -> None:
        """`norms` make each layer's inputs."""
        super().__init__(residency, layers, None, params)
        plan, self._decoder, self.memory = device
        self.activity = Activity(params.accelerator)
        self._norms, self._cache, self._cpu_layers = norms, self.memory.cache, plan.cpu_layers
        self._waves = Waves(self._decoder, self.memory.slots, plan.wave_slots)
        clustering, self._ffns = plan.clustering, plan.job.model.ffns
        self._layouts, width = clustering.layouts, clustering.layouts[0].record_neurons
        widths = [clustering.widths(layer) for layer in range(clustering.layers)]
        self._first_records = [(one.cumsum() - one) // width for one in widths]
        self._cluster_neurons = clustering.neurons
        self._per_expert = [len(clustering.starts(layer)) for layer in range(clustering.layers)]
        most_records = max(layout.neurons for layout in self._layouts) // width
        self._requested, self._guessed = (Selection(1, most_records, width) for _ in range(2))
        self._shares = {
            phase: MissShare(split, plan.job.model.hidden, adaptive=params.adaptive_split)
            for phase, split in (("decode", params.split), ("prefill", params.prefill_split))
        }
        pinned = dict(self._pinned_layers(plan))
        self._one_token = OneToken(
            self._decoder, self.memory, self._waves, self._shares["decode"], pinned
        )
        self._hits = self._pinned_hits = 0  # of which the residency does not hear
        self._is_guessed = False  # the layer that runs next

    def _pinned_layers(self, plan: DevicePlan) -> Iterator[tuple[int, PinnedLayer]]:
        offsets, handles = self.residency.pinned
        for index, own in enumerate(
            plan.clustering.by_layer(offsets) if offsets.min() >= 0 else ()
        ):
            width, layout = self._layouts[index].expert_neurons, self._layouts[index]
            if (
                self._ffns[index].top_k
                and self._per_expert[index] == 1
                and index not in self._cpu_layers
            ):
                columns = np.broadcast_arrays(
                    handles[index], own, np.arange(len(own)) * width, width
                )
                clusters = np.column_stack(columns)
                yield (
                    index,
                    PinnedLayer(
                        self.layers[index], self._norms[index], clusters, layout.bytes_of(width)
                    ),
                )

    def counters(self) -> Counters:
        counters = super().counters()
        cache_hits, pinned_hits = (
            counters.cache_hits + self._hits,
            counters.pinned_hits + self._pinned_hits,
        )
        return replace(counters, cache_hits=cache_hits, pinned_hits=pinned_hits)

    def begin(self, step: Step) -> None:
        self.memory.slots.mark().wait()
        self._one_token.score()
        self._cache.begin(len(step.tokens))
        self._is_guessed = False

    def run(self, index: int, step: Step) -> None:
        """Also adds the layer's output to the residual."""
        decoder, cache, tokens = self._decoder, self._cache, len(step.tokens)
        if index in cache.changed:
            decoder.place(index, cache.slots[index])
            cache.changed.discard(index)
        started, report, was_guessed = now_ns(), not cache.whole[index], self._is_guessed
        is_next_pinned = tokens == 1 and index + 1 in self._one_token.layers
        self._is_guessed = report and is_next_pinned and not cache.whole[index + 1]
        decoder.start_experts(index, report=report, guess=self._is_guessed)
        pairs = tokens * (self._ffns[index].top_k or 1) * self._per_expert[index]
        if not report:
            routed, hits, cpu_uses = now_ns(), min(pairs, len(cache.slots[index])), 0
            if self._streams:
                self._request(index, [])
        elif was_guessed and not self._shares["decode"].is_probe_due:
            count, cpu_uses = self._one_token.serve(index)
            routed, hits = self._one_token.routed_ns, pairs - count
            self._pinned_hits += count
        else:
            choices, routed = decoder.choices(), now_ns()
            clusters, uses = self._needed(index, choices)
            cache.use(index, clusters, uses)
            misses = (cache.slots[index][clusters] < 0).nonzero()[0]
            hits, cpu_uses = len(clusters) - len(misses), 0
            if len(misses) or self._streams:
                cpu_uses = self._serve(index, step, choices, clusters[misses], uses[misses])
        decoder.add_ffn(index, with_cpu=cpu_uses > 0)

        self._hits += hits
        activity = self.activity
        assert activity
        activity.totals.waited_ns += routed - started
        activity.totals.neurons += pairs * self._cluster_neurons
        activity.totals.device_neurons += (pairs - cpu_uses) * self._cluster_neurons
        if activity.spans is not None:
            activity.spans.append(Overlap((started, routed), (routed, now_ns()), hits))

    def _clusters_of(self, layer: int, experts: Ints) -> Ints:
        each = self._per_expert[layer]
        return experts if each == 1 else (experts[:, None] * each + np.arange(each)).ravel()

    def _needed(self, layer: int, choices: Choices) -> tuple[Ints, Ints]:
        """Each cluster with the tokens that use it. The busiest come first."""
        counts = np.bincount(choices["expert"].ravel())
        experts = counts.nonzero()[0]
        if len(choices) > 1:
            experts = experts[np.argsort(-counts[experts], kind="stable")]
        return self._clusters_of(layer, experts), counts[experts].repeat(self._per_expert[layer])

    def _request(self, layer: int, clusters: list[int]) -> None:
        self._requested.list_units(np.sort(self._first_records[layer][clusters]))
        self.residency.request(layer, self._requested.units)

    def _serve(self, layer: int, step: Step, choices: Choices, missing: Ints, uses: Ints) -> int:
        """Returns how many uses the CPU took."""
        tokens, share, task = len(choices), self._shares[step.phase], self.layers[layer].task
        left, count, is_probe, kept = missing.tolist(), 0, False, dict[int, int]()
        if left and layer not in self._cpu_layers:
            count = share.choose(uses, tokens) if tokens > 1 else share.for_one_token(len(left))
            is_probe = share.next_is_probe()
            count = share.for_probe(count, len(left)) if is_probe else count
            is_prompt = tokens > UNSCORED_CHUNK
            most = len(left) if is_prompt else max(count, self._per_expert[layer])
            kept = self._cache.admit(layer, left, most, is_prompt=is_prompt)
            if tokens == 1:  # all are as busy, and these are copied anyway
                left.sort(key=kept.__contains__, reverse=True)
        misses = _Misses(layer, left, set(left[:count]), kept, is_probe)

        task.tokens, scores_host = tokens, self._streams and tokens > UNSCORED_CHUNK
        if self._ffns[layer].top_k and (count < len(left) or scores_host):
            task.scales[:tokens] = 0
            task.scales[np.arange(tokens)[:, None], choices["expert"]] = choices["weight"]
        if scores_host:
            self.residency.score(layer, task.scales, tokens, self._layouts[layer].expert_neurons)
        self._request(layer, left)
        if self._streams:
            self._look_ahead(layer, step)
        if count < len(left):
            self._fill_inputs(layer, tokens)
        if left:
            self._drain_or_repair(misses)
        if is_probe:
            share.record(uses, count, *misses.seconds)
        return int(uses[count:].sum())

    def _fill_inputs(self, layer: int, tokens: int) -> None:
        self._decoder.read_normed()
        buffers, norm = self._decoder.buffers, self._norms[layer]
        assert norm.weights is not None
        np.multiply(buffers.normed[:tokens], norm.weights, out=buffers.ffn_inputs[:tokens])
        if norm.bias is not None:
            buffers.ffn_inputs[:tokens] += norm.bias

    def _guess(self, layer: int, experts: Ints) -> Selection:
        clusters = self._clusters_of(layer, experts)
        self._guessed.list_units(
            self._first_records[layer][clusters[self._cache.slots[layer][clusters] < 0]]
        )
        return self._guessed

    def _look_ahead(self, layer: int, step: Step) -> None:
        """From disk into the host's cache."""
        if step.phase == "decode":
            for later in self._ahead[layer]:
                self._decoder.read_normed()
                experts = self.layers[later].selector.guess(step).ids.astype(np.int64)
                self.residency.prefetch(later, self._guess(later, experts).units)
        elif layer + 1 < len(self.layers):
            ffn = self._ffns[layer + 1]
            if len(step.tokens) * ffn.active_share >= _USES_TO_READ_AHEAD:
                self.residency.read_ahead(
                    layer + 1, self._guess(layer + 1, np.arange(ffn.experts)).units
                )

    def _drain_or_repair(self, misses: _Misses) -> None:
        task = self.layers[misses.layer].task
        self._waves.begin(misses.layer)
        try:
            self._drain(misses)
        except DamagedStoreError as damage:
            self.residency.recover(damage)
            task.outputs[: task.tokens] = 0
            self._request(misses.layer, misses.left)
            self._drain(misses)

    def _drain(self, misses: _Misses) -> None:
        residency, layer = self.residency, self.layers[misses.layer]
        if not (misses.for_device or misses.kept or misses.is_probe):
            self._drains[misses.layer](layer.task, residency)
            return
        copies_from_slots = False
        if misses.is_probe:
            self.memory.slots.mark().wait()  # earlier copies are no part of it
        try:
            while count := residency.next():
                if count > 0:
                    copies_from_slots |= self._take(misses, residency.batch[:count])
                elif count == SLOTS_FULL:
                    self.memory.slots.mark().wait()
                    residency.release()
                else:
                    raise residency.failure()
        except BaseException:
            self.memory.slots.mark().wait()
            raise
        self._waves.finish()
        if copies_from_slots:
            self.memory.slots.mark().wait()
        residency.release()

    def _time_wave(self, tokens: int, started: float) -> float:
        """For one token, only the copy counts: launching takes the same for any number."""
        self.memory.slots.mark().wait()
        copied = perf_counter()
        self._waves.launch()
        self._waves.wait()
        return (copied if tokens == 1 else perf_counter()) - started

    def _take(self, misses: _Misses, batch: Clusters) -> bool:
        """Returns whether a copy is reading the host's cache."""
        index, layout, started = misses.layer, self._layouts[misses.layer], perf_counter()
        for_cpu, behind, from_slots = list[int](), [], False
        for row, (handle, offset, first, neurons) in enumerate(batch.tolist()):
            expert, within = divmod(first, layout.expert_neurons)
            cluster = expert * self._per_expert[index] + within // self._cluster_neurons
            slot, is_for_device = misses.kept.pop(cluster, None), cluster in misses.for_device
            if not is_for_device:
                for_cpu.append(row)
                if slot is None:
                    continue
            records = self.memory.records(index, handle, offset, layout.bytes_of(neurons))
            from_slots |= handle == SLOTS
            if is_for_device:
                self._waves.add(cluster, records, slot)
                misses.left.remove(cluster)
                if slot is not None:
                    self._cache.fill(index, cluster, slot)
            else:
                behind.append((cluster, records, slot))
        if misses.is_probe:
            misses.seconds[0] += self._time_wave(self.layers[index].task.tokens, started)
        elif not self.residency.left():
            self._waves.finish()
        for cluster, records, slot in behind:
            assert slot is not None
            self.memory.slots.upload(slot, records)
            self._cache.fill(index, cluster, slot)
        if for_cpu:
            layer, started = self.layers[index], perf_counter()
            layer.compute.submit(layer.task, batch[for_cpu])
            layer.compute.wait()
            misses.seconds[1] += perf_counter() - started
        return from_slots
