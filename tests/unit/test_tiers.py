"""The device cache's rules, and the sharing of misses, with no device."""

import numpy as np
import pytest

from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.tiers.cache import DeviceCache
from pinfer_tune.engine.tiers.share import MissShare, cpu_work
from pinfer_tune.model.records import Layout

LAYERS = Clustering((Layout("f16", "tile", "silu", True, 32, 8, 32),) * 3, 32)


def cache_of(slots):
    cache = DeviceCache(LAYERS, 2, ())
    cache.resize(2, 2 + slots)
    return cache


def step(cache, *by_layer, tokens=1):
    """Each layer's uses, by cluster. Returns what the cache then holds."""
    cache.begin(tokens)
    for layer, uses in enumerate(by_layer):
        cache.use(layer, np.array(list(uses), int), np.array(list(uses.values())))
        missing = [cluster for cluster in uses if cache.slots[layer][cluster] < 0]
        for cluster, slot in cache.admit(layer, missing, 8, is_prompt=tokens > 1).items():
            cache.fill(layer, cluster, slot)
            assert cache.slots[layer][cluster] < 0, "it hits before its copy is done"
    cache.begin(1)
    return {
        (layer, int(i)) for layer, one in enumerate(cache.slots) for i in np.flatnonzero(one >= 0)
    }


def test_only_a_clearly_busier_cluster_takes_a_slot():
    cache = cache_of(1)
    for _ in range(10):
        assert step(cache, {3: 1}) == {(0, 3)}
    turns = [step(cache, {}, {}, {5: 1}) for _ in range(14)]
    assert (turns[8], turns[-1]) == ({(0, 3)}, {(2, 5)})


def test_a_prompt_leaves_the_busiest_of_all_layers():
    found = step(cache_of(3), {0: 9, 1: 2, 2: 1}, {4: 1, 5: 7}, {6: 1, 7: 8}, tokens=32)
    assert found == {(0, 0), (1, 5), (2, 7)}


def test_a_smaller_cache_forgets_just_the_slots_that_lost_their_data():
    cache = cache_of(4)
    assert len(step(cache, {0: 1, 1: 1}, {2: 1, 3: 1})) == 4
    cache.resize(4, 5)
    assert sorted(np.concatenate(cache.slots))[-3:] == [-1, 2, 3]
    assert len(step(cache, {}, {}, {6: 1})) == 3


@pytest.mark.parametrize(
    ("device_s", "tokens", "expected"), [(1e-2, 1, 0), (1e-3, 1, 4), (1e-5, 1, 8), (1e-3, 2048, 8)]
)
def test_the_share_of_misses_follows_the_timings(device_s, tokens, expected):
    """The CPU takes 1 ms for a cluster, and far longer to be handed a long prompt."""
    share, uses, probes = MissShare(0.25, 2048, adaptive=True), np.ones(8, int), 0
    assert share.choose(uses, tokens) == 2
    for _ in range(640):
        if share.next_is_probe():
            count, probes = share.for_probe(share.choose(uses, tokens), 8), probes + 1
            share.record(uses, count, count * device_s, 1e-3 * cpu_work(uses[count:]).sum())
    assert share.choose(uses, tokens) == expected
    assert 10 <= probes < 20
