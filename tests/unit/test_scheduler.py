"""Placement, and the split between backends of known speed, on a simulated clock."""

import json
import threading
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from damage import contents, flip
from made_up import Card, PacedCard, PacedCpu
from support import all_outputs, engine_for, make_checkpoint, make_params, pack, relative_error

from pinfer_tune.cost import rates
from pinfer_tune.cost.rates import Compute
from pinfer_tune.cost.split import Planner
from pinfer_tune.cost.typical import dense_trace
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import RequestedKnobs
from pinfer_tune.engine.accelerator import scheduler
from pinfer_tune.engine.accelerator.lane import Lane
from pinfer_tune.engine.accelerator.placement import Offload, Placement
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.hooks import registry
from pinfer_tune.measure.timeline import Timeline
from pinfer_tune.plugin import Layout
from pinfer_tune.search.coordinates import Point
from pinfer_tune.system.errors import OutOfMemoryError, RunError
from pinfer_tune.system.units import MIB
from pinfer_tune.targets.engine.space import SplitSpace

ALL = 1 << 30
NEURONS, LAYERS = 4096, 4
SHARED = {"accelerator": "paced_card", "vram_size": ALL, "shared_size": ALL}


class Clock(threading.local):
    """Each thread has its own time, which passes only while a backend works."""

    seconds = 0.0

    def now(self):
        return self.seconds

    def sleep_until(self, moment):
        self.seconds = max(self.seconds, moment)


@pytest.fixture
def clock(monkeypatch):
    clock, start = Clock(), Lane.start

    def start_in_step(lane, job):
        def timed(handed_over=clock.seconds):
            clock.seconds = handed_over
            return job(), clock.seconds

        def finish(finishing=start(lane, timed)):  # noqa: B008 (it must start now)
            result, ended = finishing()
            clock.sleep_until(ended)
            return result

        return finish

    monkeypatch.setattr(Lane, "start", start_in_step)
    monkeypatch.setattr(PacedCpu, "clock", clock)
    monkeypatch.setattr(scheduler, "now_ns", lambda: round(clock.seconds * 1e9))
    return clock


@pytest.fixture
def install(monkeypatch):
    def install(*backends):
        plugin = registry.Plugin(
            "made_up", "tests", {"backends": {one.name: one for one in backends}}
        )
        monkeypatch.setattr(registry, "plugins", lambda found=registry.plugins(): [*found, plugin])  # noqa: B008
        return backends

    return install


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"intermediate_size": NEURONS, "num_hidden_layers": LAYERS}
    return pack(make_checkpoint(folder / "model", **sizes), folder)


def step(engine, clock, cpu, card, tokens=1):
    """The accelerator's share of one step, and the step's seconds."""
    engine.sequence.reset()
    cpu.work, card.work, started = 0, 0, clock.now()
    engine.decode(1) if tokens == 1 else engine.prefill([1] * tokens)
    assert cpu.work + card.work == NEURONS * LAYERS * tokens
    return card.work / (cpu.work + card.work), clock.now() - started


def assert_near_ideal(share, seconds, cpu_s, card_s, tokens=1):
    assert share == pytest.approx(cpu_s / (cpu_s + card_s), rel=0.1)
    assert seconds <= 1.1 * tokens * NEURONS * LAYERS / (1 / cpu_s + 1 / card_s)


@pytest.mark.parametrize("start", [0, 0.5, 1])
@pytest.mark.parametrize("faster", [0.25, 1, 3, 10])
def test_the_split_finds_the_ideal_from_any_start(store, clock, install, start, faster):
    cpu, card = install(PacedCpu(1e-6), PacedCard(1e-6 / faster))
    engine = engine_for(store, cpu.name, split=start, **SHARED)
    steps = [step(engine, clock, cpu, card) for _ in range(5)]
    assert_near_ideal(*steps[-1], cpu.neuron_s, card.neuron_s)


@pytest.mark.parametrize("slowed", [0, 1], ids=["cpu", "accelerator"])
def test_it_recovers_within_20_tokens_when_one_side_halves_its_speed(store, clock, install, slowed):
    both = cpu, card = install(PacedCpu(2e-6), PacedCard(1e-6))
    engine = engine_for(store, cpu.name, **SHARED)
    for factor in (1, 2, 0.5):  # and back again
        both[slowed].neuron_s *= factor
        steps = [step(engine, clock, cpu, card) for _ in range(30)]
        for found in steps[19:]:
            assert_near_ideal(*found, cpu.neuron_s, card.neuron_s)


def test_a_fixed_split_stays_where_it_is_put(store, clock, install):
    cpu, card = install(PacedCpu(1e-6), PacedCard(1e-7))
    engine = engine_for(store, cpu.name, split=0.25, adaptive_split=False, **SHARED)
    assert {step(engine, clock, cpu, card)[0] for _ in range(9)} == {0.25}


def test_a_prompt_has_a_split_of_its_own(store, clock, install):
    cpu, card = install(PacedCpu(1e-6), PacedCard(3e-6, prompt_neuron_s=2e-7))
    engine = engine_for(store, cpu.name, **SHARED)
    for _ in range(5):
        prompt, token = step(engine, clock, cpu, card, 16), step(engine, clock, cpu, card)
    assert_near_ideal(*prompt, cpu.neuron_s, card.prompt_neuron_s, tokens=16)
    assert_near_ideal(*token, cpu.neuron_s, card.neuron_s)


def test_an_accelerator_whose_calls_cost_too_much_is_dropped_and_taken_back(store, clock, install):
    cpu, card = install(PacedCpu(1e-6), PacedCard(1e-7, call_s=1.5e-6 * NEURONS))
    engine = engine_for(store, cpu.name, **SHARED)
    seconds = [step(engine, clock, cpu, card)[1] for _ in range(80)]
    assert np.mean(seconds[40:]) <= 1.05 * NEURONS * LAYERS * cpu.neuron_s
    card.call_s = 0
    steps = [step(engine, clock, cpu, card) for _ in range(30)]
    assert_near_ideal(*steps[-1], cpu.neuron_s, card.neuron_s)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen2_moe"])
@pytest.mark.parametrize(
    "knobs",
    [
        {"vram_size": ALL},
        {"vram_size": ALL, "shared_size": ALL, "cpu_layers": (-1,)},
        {"vram_size": 60_000, "shared_size": 20_000},
        {"vram_size": 60_000, "hot_neuron_threshold": 0.6, "cache_size": 50_000},
        {"vram_size": ALL, "hot_neuron_threshold": 0.3, "prefetch_depth": 1, "cache_size": 90_000},
    ],
)
def test_no_placement_changes_a_logit_or_a_read(tmp_path, install, kind, knobs):
    install(Card())
    store, tokens = pack(make_checkpoint(tmp_path / "model", kind), tmp_path), list(range(40, 60))
    alone, split = engine_for(store, **knobs), engine_for(store, accelerator="card", **knobs)
    for size in (1, 7):
        expected = all_outputs(alone, tokens, size)
        assert relative_error(all_outputs(split, tokens, size), expected) == 0
    assert split.counters() == alone.counters()
    assert split.ffn.scheduler.totals.device_neurons > 0


def test_the_two_sides_work_at_once_and_the_timeline_shows_it(store, install, tmp_path):
    """Neither side can finish until the other has started."""
    meeting = threading.Barrier(2, timeout=60)

    class Meeting:
        now = staticmethod(lambda: meeting.wait() * 0)
        sleep_until = staticmethod(lambda moment: None)

    cpu, card = install(PacedCpu(), PacedCard())
    cpu.clock = card.clock = Meeting
    engine = engine_for(store, cpu.name, adaptive_split=False, **SHARED)
    with Timeline(engine, cpu.name, keep_spans=True) as timeline, timeline.token():
        engine.decode(1)
    timeline.write(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    ours, theirs = (
        [e for e in events if e["name"] == f"{side}'s share"] for side in ("CPU", "accelerator")
    )
    assert len(ours) == LAYERS
    for one, other in zip(ours, theirs, strict=True):
        assert (tracks[one["tid"]], tracks[other["tid"]]) == ("engine", card.name)
        assert one["ts"] <= other["ts"] < one["ts"] + one["dur"]
    assert timeline.accelerator_share == 0.5


@pytest.mark.parametrize(
    ("raised", "kind", "words"),
    [
        (MemoryError, OutOfMemoryError, "ran out of device memory"),
        (OSError("reset"), RunError, "reset"),
    ],
)
def test_a_fault_in_the_middle_of_a_token_names_the_backend(store, install, raised, kind, words):
    class Failing:
        @staticmethod
        def now():
            raise raised

    (card,) = install(PacedCard())
    engine, card.clock = engine_for(store, **SHARED), Failing
    with pytest.raises(kind, match=f"the backend paced_card .*{words}"):
        engine.decode(1)


@pytest.mark.parametrize("cpu_layers", [(), (1,)])
@pytest.mark.parametrize("room", [0, 1, 4.5, 7])
def test_no_other_choice_of_clusters_covers_more_in_that_vram(store, install, room, cpu_layers):
    install(Card())
    clustering = Clustering(store.packing.layouts, NEURONS // 4)
    counts = np.random.default_rng(0).integers(0, 99, (LAYERS, 1, NEURONS), np.uint32) ** 4 // 1000
    fired, ranking = counts.reshape(16, -1).sum(axis=1), Ranking(clustering, counts)
    vram = int(room * clustering.sizes[0])
    params = make_params(accelerator="card", vram_size=vram, cpu_layers=cpu_layers)
    held = ranking.order[Placement(clustering, ranking, params).held]
    allowed = [cluster for cluster in range(16) if cluster // 4 not in cpu_layers]
    assert set(held) <= set(allowed)
    assert clustering.sizes[held].sum() <= vram
    assert fired[held].sum() == max(
        fired[[*some]].sum() for some in combinations(allowed, int(room))
    )


def test_the_cost_model_starts_the_split_and_leaves_layers_that_would_lose(store, install):
    install(Card())
    clustering, counts = (
        Clustering(store.packing.layouts, 32),
        np.full((LAYERS, 1, NEURONS), 9, "u4"),
    )
    counts[2, 0, 32:] = 1  # so only one of its clusters is among the busiest
    layer_s, layer_bytes = 4e-3, store.layout.layer_bytes
    cpu = Compute(0, 0, layer_s / layer_bytes, 0)
    params = make_params(accelerator="card", vram_size=3 * layer_bytes + clustering.sizes[0])

    def planner(call_s):
        card = Compute(call_s, 0, cpu.byte_s / 3, 0)
        return Planner(
            clustering, Ranking(clustering, counts), dense_trace(store.packing), cpu, card
        )

    assert planner(0).split() == 0.75
    assert planner(layer_s / 2).split() == pytest.approx(0.375, abs=0.006)
    assert planner(layer_s).cpu_layers(params) is None
    counts[2, 0, :32] = 10
    counts[2, 0, 32:] = 8
    assert planner(0).cpu_layers(params) == (2,)


@pytest.mark.parametrize(("selector", "share"), [("dense", 0.25), ("gate_first", 0.75)])
def test_a_share_of_the_work_follows_bytes_where_nothing_is_skipped(
    store, install, selector, share
):
    install(Card())
    counts = np.ones((LAYERS, 1, NEURONS), "u4")
    counts[..., : NEURONS // 4] = 9
    fitter = Fitter(MemoryModel(store.packing, registry.backend("native"), 64, 0), ALL, counts)
    params = make_params(accelerator="card", vram_size=store.packing.record_bytes // 4)
    fitter.placement(params)  # which it keeps
    placement = fitter.placement(params.model_copy(update={"selector": selector}))
    for shares in placement.shares(LAYERS * NEURONS):
        assert shares == pytest.approx([share] * LAYERS)


@pytest.mark.parametrize(
    ("layer_mib", "vram_mib", "call_mib"), [(24, 1024, 24), (96, 1024, 64), (96, 32, 16)]
)
def test_an_accelerator_is_probed_with_large_calls(
    install, monkeypatch, layer_mib, vram_mib, call_mib
):
    install(Card())
    monkeypatch.setattr(rates, "_fitted", lambda kernel: kernel.layout.layer_bytes)
    layout = Layout("f16", "tile", "relu", False, 1024, 1, 256 * layer_mib)
    assert rates._by_work_group("card", layout, vram_mib * MIB) == {0: call_mib * MIB}


def test_the_search_varies_what_an_accelerator_holds_and_shares(store, install):
    install(card := Card())
    counts, records = np.ones((LAYERS, 1, NEURONS), "u4"), store.packing.record_bytes
    fitter = Fitter(MemoryModel(store.packing, registry.backend("native"), 64, 0), ALL, counts)
    fitter = fitter.offloading({"card": Offload(card.processor(), ALL, 0)})
    default = make_params(accelerator="card", vram_size=records // 4)
    space = SplitSpace(fitter, RequestedKnobs(), default, streams=True, phases=("decode",))

    def at(vram_share, shared_share):
        point = Point({"vram_share": vram_share, "shared_share": shared_share})
        return space.suggest(point, default)

    assert 0 < at(0, 0).vram_size < at(0.5, 0).vram_size < at(1, 0).vram_size
    assert 0 == at(0.5, 0).shared_size < at(0.5, 0.5).shared_size < at(0.5, 1).shared_size


def test_an_accelerator_holds_a_cluster_however_little_memory_is_free(store, install):
    install(card := Card())
    counts = np.ones((LAYERS, 1, NEURONS), "u4")
    fitter = Fitter(MemoryModel(store.packing, registry.backend("native"), 64, 0), ALL, counts)
    fitter = fitter.offloading({"card": Offload(card.processor(), ALL, 0)})
    params = make_params(accelerator="card", cluster_size=NEURONS // 2, hot_neuron_threshold=0)
    cluster_bytes = store.packing.record_bytes // LAYERS // 2
    for free_bytes in (0, cluster_bytes // 2, 2 * cluster_bytes):
        tight = fitter.within(fitter.memory.plan(params).total_bytes + free_bytes)
        space = SplitSpace(tight, RequestedKnobs(), params, streams=True, phases=("decode",))
        searched = space.suggest(Point({"vram_share": 0}), params)
        assert min(searched.vram_size, tight.offloaded(params, {}).vram_size) >= cluster_bytes


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("holder", ["the accelerator", "the cache"])
def test_a_damaged_cluster_is_repaired_on_either_side(
    llama, tmp_path, install, holder, monkeypatch
):
    install(Card())
    monkeypatch.setattr("pinfer_tune.engine.clusters._spread", lambda one: np.arange(one.count))
    store, tokens = pack(llama, tmp_path), [3, 250, 77]
    knobs = {"vram_size": ALL, "hot_neuron_threshold": 0.5, "cache_size": 100_000}
    split = partial(engine_for, store, accelerator="card", **knobs)
    sound, expected = contents(store.folder), all_outputs(split(), tokens)
    # The first clusters are the hot ones, and the last is read while the accelerator computes.
    held = holder == "the accelerator"
    flip(store.folder / "records.bin", 7 if held else store.packing.record_bytes - 7)
    engine = split()
    assert (contents(store.folder) == sound) == held
    np.testing.assert_array_equal(all_outputs(engine, tokens), expected)
    assert engine.ffn.scheduler.totals.device_neurons > 0
    assert contents(store.folder) == sound
