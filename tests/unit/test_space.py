"""The default config and the search space, on granite's shapes."""

import re
from dataclasses import replace

import numpy as np
import optuna
import pytest

from pinfer_tune import InputError
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import RequestedKnobs
from pinfer_tune.engine.knobs import can_retune
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.hooks import registry
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import LayerSpec, ModelSpec, Transformer
from pinfer_tune.search.coordinates import Point
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.units import MIB
from pinfer_tune.targets.engine.live_space import LiveSpace
from pinfer_tune.targets.engine.space import Space, Spaces, TimedWork

LAYER = LayerSpec(Attention(16, 8, 64, (1.0,) * 32, 1), Ffn(512, experts=32, top_k=8))
SHAPE = Transformer(49155, 1e-6, True, 4096)
MODEL = ModelSpec("granitemoe", (LAYER,) * 24, 1024, "silu", transformer=SHAPE)


def fitter(budget_mib):
    memory = MemoryModel(Packing(MODEL, "q4_0", "tile"), registry.backend("native"), 512, 70 * MIB)
    counts = np.random.default_rng(0).integers(0, 100, (24, 32, 1), np.uint32).repeat(512, axis=2)
    return Fitter(memory, budget_mib * MIB, counts)


def sample(space, count=60):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.suggest(study.ask()) for _ in range(count)]


def test_the_default_pins_a_model_that_fits():
    default = fitter(1024).default({})
    assert (default.hot_neuron_threshold, default.cache_size, default.prefetch_depth) == (1, 0, 0)


def test_otherwise_the_default_caches_in_all_of_the_free_memory():
    fit = fitter(512)
    default = fit.default({})
    plan = fit.plan(default)
    assert (default.cluster_size, default.prefetch_depth, default.cache_policy) == (512, 1, "decay")
    assert plan.hot_bytes == 0
    assert 511 * MIB < plan.total_bytes <= 512 * MIB


def test_the_stated_minimum_is_the_smallest_budget_that_works():
    with pytest.raises(InputError) as refusal:
        fitter(100).default({})
    minimum = int(re.search(r"minimum is (\d+) MiB", str(refusal.value))[1])
    assert fitter(minimum).fits(fitter(minimum).default({}))
    with pytest.raises(InputError):
        fitter(minimum - 1).default({})


def test_every_point_fits_and_the_four_knobs_all_vary():
    fit = fitter(400)
    points = sample(Space(fit, RequestedKnobs()))
    assert all(fit.plan(point).total_bytes <= 400 * MIB for point in points)
    assert {point.cluster_size for point in points} == {32, 64, 128, 256, 512}
    assert {point.prefetch_depth for point in points} == {0, 1, 2, 3}
    for name in ("cache_policy", "cache_window_size", "prefetch_quota", "merge_size", "io_depth"):
        assert len({getattr(point, name) for point in points}) >= 3
    for part in ("hot_bytes", "cache_bytes"):
        shares = [getattr(fit.plan(point), part) / fit.free_bytes(point) for point in points]
        assert min(shares) < 0.1
        assert max(shares) > 0.85


@pytest.mark.parametrize("ffn", [LAYER.ffn, Ffn(16384)])
@pytest.mark.parametrize("budget_mib", [300, 512, 2048])
def test_the_default_is_a_point_of_the_space(ffn, budget_mib):
    packing = Packing(replace(MODEL, layers=(replace(LAYER, ffn=ffn),) * 24), "q4_0", "tile")
    memory = MemoryModel(packing, registry.backend("native"), 512, 70 * MIB)
    space = Space(Fitter(memory, budget_mib * MIB, None), RequestedKnobs())
    assert space.suggest(Point(space.coordinates(space.default))) == space.default
    live = LiveSpace(space, space.default, with_threads=True)
    assert live.suggest(Point(live.seeds()[0])) == space.default
    for params in filter(None, sample(live, 20)):
        assert params in live
        opened = live.largest()
        assert can_retune(opened, params.model_copy(update={"cache_size": opened.cache_size}))


def test_fixed_and_bounded_knobs_hold_for_every_point_and_the_default():
    settings = {"cluster-size": "50..200", "cache_size": "10M..20 MiB", "prefetch_depth": 1,
                "hot_neuron_threshold": "0,1..0.2", "cache_policy": "Window"}  # fmt: skip
    space = Space(fitter(512), RequestedKnobs.parse(settings))
    for point in [space.default, *sample(space)]:
        assert point.cluster_size in (64, 128, 192)
        assert 10 * MIB <= point.cache_size <= 20 * MIB
        assert 0.1 <= point.hot_neuron_threshold <= 0.2
        assert (point.prefetch_depth, point.cache_policy) == (1, "window")


def test_knobs_that_cannot_matter_are_left_out_with_a_line():
    whole, prompts = (
        Space(fitter(1024), RequestedKnobs()),
        Space(fitter(512), RequestedKnobs(), TimedWork(("prefill",))),
    )
    usual = whole.default.model_dump(include={"threads", "prefill_threads"})
    assert {point.model_copy(update=usual) for point in sample(whole)} == {whole.default}
    assert {point.most_threads for point in sample(whole)} == {whole.default.threads}
    assert "cache and prefetch knobs are left out" in whole.left_out()[0]
    points = sample(prompts)
    assert {(point.prefetch_depth, point.prefetch_quota) for point in points} == {
        (1, prompts.default.prefetch_quota)
    }
    assert len({point.chunk_size for point in points}) > 10
    assert "prefetch knobs are left out" in prompts.left_out()[0]
    assert Space(fitter(512), RequestedKnobs()).left_out() == []


def test_a_shrinking_space_runs_from_the_least_budget_to_the_whole_model():
    fit = fitter(4096)
    spaces = Spaces(Space(fit, RequestedKnobs()), {}, shrinks=True)
    start = spaces.starts()[0]
    points = [spaces.suggest(Point(start | {"memory_share": s})) for s in (0.05, 0.5, 1)]
    sizes = [fit.plan(point).total_bytes / MIB for point in points]
    assert sizes[0] < 230 < sizes[1] < 500 < sizes[2]
    assert points[2].hot_neuron_threshold == 1
