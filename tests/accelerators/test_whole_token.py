"""A whole token on `opencl`: real families, a device that others share, and the commands."""

import json
import weakref
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from converted_models import CONTEXT, TOKENS, gguf_of, logits_of
from damage import flip
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from support import (
    all_outputs,
    cli_json,
    engine_for,
    in_place,
    make_checkpoint,
    need,
    pack,
    relative_error,
    watched,
)

from pinfer_tune import Setup, Tuned
from pinfer_tune.deploy.conversing import for_conversations
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.device_plan import DRIVER_RESERVE_BYTES
from pinfer_tune.hooks import registry
from pinfer_tune.serve.conversations import Conversations
from pinfer_tune.serve.parking import Parking
from pinfer_tune.system.errors import OutOfMemoryError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import GIB, MIB
from pinfer_tune.testing.models import MODELS, random_store

FORMATS = Path(__file__).parents[1] / "formats"
ON_DEVICE = {"accelerator": "opencl", "offload": "token"}
TEXT = np.random.default_rng(0).integers(0, 200, 3000).tolist()


@pytest.fixture(autouse=True)
def backend():
    reason = registry.installed("opencl").unavailable()
    need(not reason, reason)
    return registry.installed("opencl")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return random_store(tmp_path_factory.mktemp("hybrid"), MODELS["hybrid"], ("f16",))


class Card:
    """Counts the device's buffers, and refuses those that pass its size."""

    def __init__(self):
        self.size, self.used, self.peak = GIB, 0, 0

    def take(self, buffer, size):
        if self.used + size > self.size:
            raise MemoryError
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(buffer, self._free, size)

    def _free(self, size):
        self.used -= size


@pytest.fixture
def card(backend, monkeypatch):
    import pyopencl

    class Counted(pyopencl.Buffer):
        def __init__(self, context, flags, size):
            super().__init__(context, flags, size)
            card.take(self, size)

    card = Card()
    monkeypatch.setattr(pyopencl, "Buffer", Counted)
    return card


def cached(store, slots, hot=0, **knobs):
    slot = store.layout.bytes_of(256)
    sizes = {"vram_size": (hot + slots) * slot, "vram_cache_size": slots * slot}
    return engine_for(store, context=3000, cluster_size=256, **ON_DEVICE | sizes | knobs)


def assert_right(engine, tokens=24, step=12):
    expected = all_outputs(engine_for(engine.store, cluster_size=256), TEXT[:tokens], step)
    assert relative_error(all_outputs(engine, TEXT[:tokens], step), expected) < 2e-3


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss", "gemma4", "deepseek-v3"])
def test_logits_are_llama_cpps_with_a_cache_of_one_slot(name, tmp_path):
    store = pack(gguf_of(name), tmp_path)
    size = store.layout.bytes_of(32) + 255
    engine = engine_for(store, context=CONTEXT, vram_size=size, vram_cache_size=size, **ON_DEVICE)
    assert relative_error(all_outputs(engine, TOKENS, 7), logits_of(name)) < 2e-3


def test_a_rare_type_in_the_dense_part_is_widened_as_it_is_loaded(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    types = {"attn_q": Type.Q5_1, "attn_k": Type.Q5_1, "attn_v": Type.Q5_1, "output": Type.BF16}
    model = make_checkpoint(tmp_path / "model", **sizes)
    store = in_place(
        convert(model, lambda name: types.get(name.split(".")[-2], Type.F16)), tmp_path
    )
    assert store.packing.computed_types == {"q5_1", "bf16", "f16"}
    found, expected = (
        all_outputs(engine_for(store, **knobs), TOKENS, 30) for knobs in (ON_DEVICE, {})
    )
    assert relative_error(found, expected) < 2e-2


def test_the_cache_follows_the_text_and_then_nothing_misses(store):
    engine = cached(store, 6, hot_neuron_threshold=0, split=0, adaptive_split=False)
    engine.make_room(3000)
    for token in (5, 77):
        for _ in range(200):
            engine.decode(token)
        before = engine.counters()
        engine.decode(token)
        assert (engine.counters() - before).misses <= 1
        assert (engine.counters() - before).cache_hits >= 5


def test_the_kv_cache_lends_its_room_and_the_plan_holds(store, card):
    engine = cached(store, 4, hot=2)
    slots, plan = engine.ffn.memory.slots, engine.lending.device
    at_first = slots.count
    engine.make_room(3000)
    assert at_first > slots.count == 2 * plan.wave_slots + 6
    other = engine.new_sequence()
    assert slots.count < 2 * plan.wave_slots + 6
    assert_right(engine)
    engine.drop(other)
    assert_right(engine)
    assert slots.count == at_first
    assert 0.7 < card.peak / (plan.fixed_bytes + engine.ffn.params.vram_size) <= 1


@pytest.mark.parametrize(("hot", "slots"), [(0, 18), (18, 0), (6, 12)])
def test_a_device_with_less_room_than_planned_holds_fewer_clusters(store, card, hot, slots):
    roomy = cached(store, slots, hot)
    plan, all_slots = roomy.lending.device, roomy.ffn.memory.slots.count
    roomy.make_room(3000)
    card.size = card.used - 8 * plan.slot_bytes
    del roomy
    engine = cached(store, slots, hot)
    engine.make_room(3000)
    assert 2 * plan.wave_slots < engine.ffn.memory.slots.count < all_slots
    assert_right(engine)


def test_memory_that_another_program_takes_later_comes_out_of_the_cache(store, card):
    engine = cached(store, 18)
    engine.prefill(TEXT[:20])
    card.size, before = card.used - MIB, engine.ffn.memory.slots.count
    engine.new_sequence()
    assert engine.ffn.memory.slots.count < before - 2
    assert_right(engine)
    engine.make_room(3000)
    card.size = card.used  # a KV cache is copied even to shrink
    assert_right(engine)


def test_an_interrupted_resize_is_made_up_for(store, monkeypatch):
    engine = cached(store, 4)
    other, states = engine.new_sequence(), engine.sequence.states
    engine.make_room(3000)
    full = states.on_device.layers[1].size
    with monkeypatch.context() as patch:
        patch.setattr(states, "commit", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.make_room(10)
    engine.make_room(10, other)
    engine.make_room(3000)
    assert states.on_device.layers[1].size == full


@pytest.mark.parametrize("offload", ["token", "ffn"])
@pytest.mark.parametrize("call", [1, 2])
def test_ctrl_c_while_the_cpu_computes_leaves_nothing_behind(store, monkeypatch, offload, call):
    """The signal is raised as the call into C returns."""
    engine = cached(store, 1, hot=3, offload=offload, split=0, adaptive_split=False)
    compute, calls = engine.ffn.layers[0].compute, count(1)
    submit = compute.submit

    def interrupted(task, clusters):
        submit(task, clusters)
        if next(calls) == call:
            raise KeyboardInterrupt

    monkeypatch.setattr(compute, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        all_outputs(engine, TEXT[-9:])
    assert_right(engine, 4, 1)


def test_free_memory_that_the_driver_reports_is_respected(store, backend, monkeypatch):
    free = DRIVER_RESERVE_BYTES + 12 * store.layout.bytes_of(256)
    monkeypatch.setattr(type(backend), "free_bytes", lambda _: free)
    engine = cached(store, 18)
    assert 6 < engine.ffn.memory.slots.count <= 12
    assert_right(engine)


def test_no_room_for_the_dense_part_names_the_option(store, card):
    card.size = MIB
    with pytest.raises(OutOfMemoryError, match="lower --vram"):
        cached(store, 1)


def test_a_conversation_is_parked_from_both_sides_and_goes_on(store, tmp_path):
    engine = cached(store, 8, cpu_layers=(0,))
    expected = all_outputs(engine, TEXT[:60], 64)[-1]
    conversations = Conversations(engine, Parking(tmp_path, GIB, "e" * 16, 3000, keep=False), 0)
    owner, other = b"a" * 32, b"b" * 32
    engine.prefill(TEXT[:50], first := conversations.open(owner, TEXT[:50], 60, reuse=True))
    conversations.close(first, keep=True)
    conversations.close(conversations.open(other, TEXT[9:], 3000, reuse=True), keep=False)
    again = conversations.open(owner, TEXT[:60], 60, reuse=True)
    assert (again is first, again.position) == (False, 50)
    engine.prefill(TEXT[50:60], again)
    assert relative_error(engine.output(), expected) < 2e-3


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("split", [0, 0.5, 1])
def test_damage_that_a_miss_meets_is_repaired(tmp_path, split):
    store = pack(make_checkpoint(tmp_path / "model", "mixtral", head_dim=16), tmp_path)
    expected = all_outputs(engine_for(store), TOKENS, 30)
    knobs = {"hot_neuron_threshold": 0, "prefill_split": split, "adaptive_split": False}
    engine = engine_for(store, vram_size=50_000, vram_cache_size=50_000, **ON_DEVICE, **knobs)
    flip(store.folder / "records.bin", store.layout.layer_bytes * 3 // 2)
    assert relative_error(all_outputs(engine, TOKENS, 30), expected) < 2e-3


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 16, "head_dim": 16}
    model = make_checkpoint(tmp_path_factory.mktemp("moe"), "mixtral", **sizes)
    return model, "--quant", "f16", "--context", 128, "--max-kl", 0


def test_run_tunes_a_whole_token_and_the_config_follows_other_options(mixture, tmp_path):
    options = (*mixture, "--backend", "opencl", "--vram", "30MiB")
    whole = cli_json("run", *options, "--dry-run")["memory"]
    budget = sum(whole.values()) - whole["hot_bytes"] + 8 * MIB
    config = cli_json("run", *options, "--memory", budget, "--time", "15s", "--out", tmp_path)
    assert (config["params"]["offload"], config["search"]["failed_trials"]) == ("token", 0)
    assert config["measured"]["accelerator_share"] > 0.1
    assert config["measured"]["read_bytes_per_token"] > 100_000

    prompt = ("Hello", "--max-tokens", 12)
    expected = cli_json("generate", mixture[0], *prompt, *mixture[1:])["tokens"]
    usage = watched("generate", tmp_path, *prompt)
    assert usage.output["tokens"] == expected
    assert usage.peak_rss_bytes <= budget
    assert for_conversations(str(tmp_path), Setup(), lambda *_: 7, Reporter()).reserved_bytes == 7
    for others in (("--vram", "20MiB"), ("--set", "shared_size=0"), ("--backend", "native")):
        assert cli_json("generate", tmp_path, *prompt, *others)["tokens"] == expected


def test_a_stored_config_gives_its_recorded_logits(tmp_path):
    sample = FORMATS / "4" / "whole-token"
    model = FORMATS / "4" / "bundle" / "model" / "model.gguf"
    tuned = Tuned.model_validate_json((sample / "tuned.json").read_text())
    assert tuned.model_dump(mode="json", exclude_unset=True) == json.loads(
        (sample / "tuned.json").read_text()
    )
    spec = EngineSpec(
        pack(model, tmp_path).folder, None, "native", tuned.budget.context, tuned.params
    )
    engine = open_engine(spec)
    assert engine.ffn.memory.slots.count > 2 * engine.lending.device.wave_slots
    expected = np.load(FORMATS / "4" / "bundle-logits.npy")
    assert relative_error(all_outputs(engine, [1, 2, 3, 4]), expected) < 2e-2


def test_a_result_says_which_mixer_ran_on_the_cpu():
    found = cli_json(
        "bench", gguf_of("deepseek-v3"), "--backend", "opencl", "--tokens", 2, "--context", 64
    )
    assert found["params"]["offload"] == "token"
    assert found["label"].endswith("latent attention on the CPU")
