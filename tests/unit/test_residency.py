"""The C cache against a naive model of it, and the bytes that it lends against the file."""

import os
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_params

from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.residency import SLOTS_FULL, Residency, pin_clusters
from pinfer_tune.hooks.host import Selection
from pinfer_tune.plugin import SLOTS, Layout
from pinfer_tune.store.cluster_source import PackedSource
from pinfer_tune.store.direct import DirectReader

LAYERS = 4
LAYOUT = Layout("q8_0", "neuron", "relu", True, hidden=200, experts=2, expert_neurons=23)
ALIKE = (LAYOUT,) * LAYERS
UNLIKE = tuple(
    replace(LAYOUT, quant=quant, experts=experts, expert_neurons=neurons)
    for quant, experts, neurons in (("q8_0", 1, 50), ("q8_0", 5, 7), ("q4_0", 2, 23), ("f16", 1, 9))
)


class NaiveCache:
    """The rules in docs/knobs.md, with sets and a scan for the victim."""

    def __init__(self, clustering, params, hot):
        self.clustering, self.params, self.hot = clustering, params, set(hot)
        self.slots = clustering.slots(params.cache_size, len(hot))
        self.layer_of = np.arange(LAYERS).repeat(clustering.per_layer)
        self.cached, self.unused_guesses = set(), set()
        self.uses, self.last_use = defaultdict(list), Counter()
        self.counts, self.token, self.clock = Counter(), 0, 0

    def score(self, cluster):
        ages = [self.token - token for token in self.uses[cluster]]
        window, policy = self.params.cache_window_size, self.params.cache_policy
        if policy == "decay":
            return sum(0.5 ** (age / window) for age in ages)
        return sum(age < window for age in ages) if policy == "window" else 0

    def admit(self, cluster, held):
        if len(self.cached) == self.slots:
            free = self.cached - set(held) - set(self.reserved)
            if not free:
                return False
            victim = min(free, key=lambda c: (round(self.score(c), 9), self.last_use[c], c))
            self.cached.remove(victim)
            self.unused_guesses.discard(victim)
        self.cached.add(cluster)
        return True

    def grant(self, wishes, held):
        while wishes and len(self.reserved) < self.slots // 2:
            cluster, layer = wishes[0], self.layer_of[wishes[0]]
            size = self.clustering.sizes[cluster]
            quota = self.params.prefetch_quota or self.clustering.layouts[layer].layer_bytes
            if cluster in self.cached:
                self.reserved.append(cluster)
            elif cluster not in self.hot and self.spent[layer] + size <= quota:
                if not self.admit(cluster, held):
                    return
                self.reserved.append(cluster)
                self.unused_guesses.add(cluster)
                self.spent[layer] += size
                self.counts["prefetches"] += 1
            wishes.pop(0)

    def layer(self, layer, needed, wishes):
        if layer == 0:
            self.token, self.reserved, self.spent = self.token + 1, [], Counter()
        kinds = defaultdict(list)
        for cluster in needed:
            kind = "prefetch_hits" if cluster in self.unused_guesses else "cache_hits"
            kind = (
                "pinned_hits"
                if cluster in self.hot
                else kind
                if cluster in self.cached
                else "misses"
            )
            kinds[kind].append(cluster)
            self.counts[kind] += 1
            self.unused_guesses.discard(cluster)
            self.clock += 1
            self.last_use[cluster] = self.clock
            self.uses[cluster].append(self.token)
        self.reserved = [c for c in self.reserved if self.layer_of[c] > layer]

        ready = kinds["pinned_hits"] + kinds["cache_hits"]
        held, missing = ready + kinds["prefetch_hits"], kinds["misses"]
        while True:
            while missing and self.admit(missing[0], held):
                held.append(missing.pop(0))
            if not missing:
                break
            held, ready = held[max((len(held) + 1) // 2, len(ready)) :], []
        self.grant(wishes, held)
        self.grant(wishes, [])


def clusters_of(clustering, layer, neurons):
    layout = clustering.layouts[layer]
    per_expert, width = clustering.per_layer[layer] // layout.experts, layout.expert_neurons
    ids = (n // width * per_expert + n % width // clustering.neurons for n in neurons)
    return [sum(clustering.per_layer[:layer]) + c for c in dict.fromkeys(ids)]


def selection(neurons):
    chosen = Selection(1, 50, width=1)
    chosen.list_units(neurons)
    return chosen


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "records.bin"
    path.write_bytes(np.random.default_rng(0).bytes(40 * 4096))
    return path


class Rig:
    def __init__(self, path, params, hot=(), direct=True, layouts=ALIKE):
        self.content = np.fromfile(path, np.uint8)
        self.clustering = Clustering(layouts, params.cluster_size)
        self.buffers, file = [None], DirectReader(path)
        file.direct &= direct
        source = PackedSource(layouts, file)
        self.pinned = pin_clusters(
            source, self.clustering, np.array(hot, np.int64), [self.pin] * LAYERS
        )
        self.residency = Residency(self.clustering, params, self.pinned, source)
        self.buffers[SLOTS] = self.residency.slots

    def pin(self, data):
        self.buffers.append(data)
        return len(self.buffers) - 1

    def check(self, layer, lent):
        *before, layout = self.clustering.layouts[: layer + 1]
        for handle, offset, first, count in lent:
            start = sum(one.layer_bytes for one in before) + layout.bytes_of(first)
            size = layout.bytes_of(count)
            assert (
                self.buffers[handle][offset : offset + size] == self.content[start : start + size]
            ).all()


def run_layer(residency, layer, needed, guessed=None, check=lambda layer, lent: None):
    """Returns the first neuron of each cluster lent. They are checked just before their release."""
    chosen = selection(needed)
    residency.request(layer, chosen.units)
    if guessed:
        chosen = selection(guessed[1])
        residency.prefetch(guessed[0], chosen.units)
    firsts, lent = [], []
    while True:
        count = residency.next()
        if count > 0:
            lent += residency.batch[:count].tolist()
            continue
        assert count in (0, SLOTS_FULL)
        check(layer, lent)
        firsts, lent = firsts + [row[2] for row in lent], []
        residency.release()
        if count == 0:
            return firsts


@settings(max_examples=400)
@given(
    st.builds(
        make_params,
        cluster_size=st.integers(1, 25),
        cache_size=st.integers(0, 60).map(lambda pages: pages * 4096),
        prefetch_depth=st.integers(0, 3),
        prefetch_quota=st.sampled_from([0, 1000, 9000]),
        cache_policy=st.sampled_from(["lru", "decay", "window"]),
        cache_window_size=st.integers(1, 6),
        io_depth=st.integers(1, 5),
        merge_size=st.sampled_from([0, 10_000, 1 << 20]),
    ),
    st.sampled_from([0, 0.3, 0.9]),
    st.booleans(),
    st.integers(0, 999),
    st.sampled_from([ALIKE, UNLIKE]),
)
def test_the_cache_agrees_with_a_naive_model_and_lends_the_right_bytes(
    records, params, pinned, direct, seed, layouts
):
    rng = np.random.default_rng(seed)
    count = Clustering(layouts, params.cluster_size).count
    hot = np.flatnonzero(rng.random(count) < pinned).tolist()
    rig = Rig(records, params, hot, direct, layouts)
    dry, naive = (
        Residency(rig.clustering, params, rig.pinned, None),
        NaiveCache(rig.clustering, params, hot),
    )
    chances = [rng.random(layout.neurons) ** rng.integers(1, 12) for layout in layouts]

    def neurons_of(layer):
        return np.flatnonzero(rng.random(len(chances[layer])) < chances[layer])

    for _, layer in np.ndindex(10, LAYERS):
        needed, later = neurons_of(layer), layer + params.prefetch_depth
        guessed = (later, rng.permutation(neurons_of(later))) if layer < later < LAYERS else None
        firsts = run_layer(rig.residency, layer, needed, guessed, rig.check)
        assert firsts == run_layer(dry, layer, needed, guessed)
        wanted = clusters_of(rig.clustering, layer, needed)
        assert len(firsts) == len(wanted)
        assert set(clusters_of(rig.clustering, layer, firsts)) == set(wanted)
        naive.layer(layer, wanted, clusters_of(rig.clustering, *guessed) if guessed else [])

    found = vars(rig.residency.counters())
    for name in ("pinned_hits", "cache_hits", "prefetch_hits", "misses", "prefetches"):
        assert found[name] == naive.counts[name], name
    assert found == vars(dry.counters())


@pytest.mark.parametrize(("merge_size", "reads", "pages"), [(1 << 20, 1, 4), (0, 10, 13)])
def test_neighbours_are_read_together_and_their_shared_pages_once(
    records, merge_size, reads, pages
):
    rig = Rig(records, make_params(cluster_size=2, cache_size=1 << 20, merge_size=merge_size))
    run_layer(rig.residency, 0, range(20), check=rig.check)
    counters = rig.residency.counters()
    assert (counters.misses, counters.reads, counters.read_bytes) == (10, reads, pages * 4096)


def test_a_layer_that_was_abandoned_does_not_spoil_the_next(records):
    rig = Rig(records, make_params(cluster_size=3, cache_size=6 * 8192))
    everything = selection(range(LAYOUT.neurons))
    for _ in range(20):
        rig.residency.request(0, everything.units)
        rig.residency.prefetch(2, everything.units)
        assert rig.residency.next() > 0
    assert len(run_layer(rig.residency, 0, range(LAYOUT.neurons), check=rig.check)) == 16


def test_a_failed_read_is_reported_and_never_lent(tmp_path, records):
    path = tmp_path / "records.bin"
    path.write_bytes(records.read_bytes())
    residency, chosen = Rig(path, make_params(cluster_size=4)).residency, selection([0])
    os.truncate(path, 0)
    residency.request(3, chosen.units)
    assert residency.next() < SLOTS_FULL
    assert "Input/output error" in str(residency.failure())
