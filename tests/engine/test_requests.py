"""Timing a workload's requests on the engine, and keeping a config sound for long prompts."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import engine_for, make_checkpoint, make_params, pack

from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.measure import requests as timing
from pinfer_tune.measure.requests import Requests, time_requests_here
from pinfer_tune.measure.speed import sample_of
from pinfer_tune.measure.workload import Workload
from pinfer_tune.system import native
from pinfer_tune.system.errors import SlowPromptsError
from pinfer_tune.system.units import MIB
from pinfer_tune.targets.engine.long_prompts import LongPrompts, long_prompt_workload

TEXT = tuple(np.random.default_rng(0).integers(0, 256, 90).tolist())
WORKLOAD = Workload("file", 50, 30, 12, 62)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("requests")
    return pack(make_checkpoint(root / "model", "mixtral"), root)


def timed(store, requests, **knobs):
    params = make_params(selector="router", **knobs)
    return time_requests_here(EngineSpec(store.folder, None, "native", 64, params), requests)


@pytest.mark.parametrize("clients", [1, 3])
def test_a_kept_start_and_other_clients_change_no_output(store, tmp_path, clients):
    engine, expected = engine_for(store), []
    engine.prefill(TEXT[:50])
    for token in TEXT[50:62]:
        expected.append(sample_of(engine.output()))
        engine.decode(token)
    workload = replace(WORKLOAD, concurrency=clients)
    requests = Requests(workload, TEXT, 99, spare_bytes=9 * MIB, kept_in=tmp_path)
    for _ in ("read, and kept", "restored"):
        found = timed(store, requests)
        np.testing.assert_allclose(found.answer, expected, atol=1e-4)
        assert (found.details.first_position, found.details.prompt_tokens) == (50, 20)
        assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("knobs", "spare_bytes", "together"),
    [({}, 9 * MIB, 4), ({"parallel": 2}, 9 * MIB, 2), ({"parallel": 8}, 9 * MIB, 8), ({}, 0, 1)],
)
def test_clients_that_do_not_run_together_wait_their_turn(
    store, monkeypatch, knobs, spare_bytes, together
):
    """On a clock by which each prompt and each step takes a second."""
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=iter(range(999)).__next__))
    requests = Requests(replace(WORKLOAD, concurrency=8), TEXT, 4, spare_bytes)
    measured, round_s = timed(store, requests, **knobs).measured, together + 11
    assert measured.tokens == 4
    assert measured.request_split.clients == together
    assert measured.request_split.prompts == together / round_s
    assert measured.request_latency_s == round_s * 8 / together
    assert measured.total_tokens_per_s == together * 12 / round_s


def test_a_prompt_keeps_its_threads_where_decoding_has_fewer(store, monkeypatch):
    engine, used, real = engine_for(store, threads=1, prefill_threads=2), [], native.fewer_threads
    monkeypatch.setattr(native, "fewer_threads", lambda *sizes: used.append(sizes) or real(*sizes))
    engine.prefill(TEXT[:9])
    engine.decode(1)
    assert used == [(2, 2), (2, 1)]


@pytest.mark.parametrize(
    ("seconds", "is_sound"),
    [([4, 4.9], True), ([4, 6, 5.5, 6], True), ([4, 6, 4, 6], False), ([0.01, 0.05], True)],
)
def test_a_finalist_with_slow_prompts_is_out_unless_the_machine_has_slowed(seconds, is_sound):
    """The default runs first, and then the two take turns."""
    runs = [SimpleNamespace(time_to_first_token_s=one, tokens_per_s=1) for one in seconds]
    prompts = LongPrompts(long_prompt_workload(20, 300, 2048), lambda *_: runs.pop(0))
    default, finalist = make_params(), make_params(threads=1)
    prompts.measure(default, 1)
    if is_sound:
        prompts.check(finalist, default, 1)
    else:
        with pytest.raises(SlowPromptsError, match=r"1080 tokens in 6\.0 s, and the default in 4"):
            prompts.check(finalist, default, 1)
    assert not runs
