"""Checks a backend's host on whole models, against the reference."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any, ClassVar

import numpy as np
import pytest

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.decoder import AbandonedError, Engine
from pinfer_tune.engine.device_plan import device_slot_bytes
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.support import lacking
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Accelerator
from pinfer_tune.measure.quality import outputs
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import FLOAT_TYPES, Floats, Quant
from pinfer_tune.store.store import Store
from pinfer_tune.system.units import round_up
from pinfer_tune.testing.backends import skip_unless_available
from pinfer_tune.testing.models import CONTEXT, MODELS, VOCAB, random_store

_TEXT: list[int] = np.random.default_rng(0).integers(0, VOCAB, CONTEXT).tolist()
_SHORT = 40
_EXACT, _QUANTISED = 3e-3, 4e-2  # the logits' relative error at f16, and where inputs are rounded
_REROUTED = 0.15  # of the tokens: rounding may give them another expert, where two nearly tie

Stores = Callable[..., Store]


def _open(store: Store, backend: str, **knobs: Any) -> Engine:
    usual = {"cluster_size": 256, "cache_size": 0, "hot_neuron_threshold": 1, "prefetch_depth": 0}
    usual |= {"threads": 2, "chunk_size": 64}
    params = Params.model_validate(usual | knobs | {"selector": store.architecture.selectors[0]})
    return open_engine(EngineSpec(store.folder, None, backend, CONTEXT, params))


def _logits(engine: Engine, length: int, step: int) -> Floats:
    engine.chunk_size = step
    found = outputs(engine, _TEXT[:length], "decode" if step == 1 else "prefill")
    return np.array([one.copy() for one in found])


@cache
def _expected(folder: Path, length: int) -> Floats:
    return _logits(_open(Store.open(folder), "reference"), length, 64)


def _judge(found: Floats, expected: Floats, store: Store) -> None:
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    is_exact = store.packing.computed_types <= FLOAT_TYPES
    wrong = np.flatnonzero(~(errors <= (_EXACT if is_exact else _QUANTISED)))
    if len(wrong) > (errors.size // 100 if is_exact else _REROUTED * errors.size):
        pytest.fail(f"the logits of tokens {wrong} have relative errors of {errors.ravel()[wrong]}")


class HostSuite:
    """For the host that a backend names. An accelerator's must be a DeviceHost.

    An unavailable backend is skipped, except where the environment variable CI is set.
    """

    backend: ClassVar[str]  # an installed one's name

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "quant" in metafunc.fixturenames:
            metafunc.parametrize("quant", registry.installed(self.backend).capabilities.quants)

    @pytest.fixture
    def stores(self, tmp_path_factory: pytest.TempPathFactory) -> Stores:
        backend, root = registry.installed(self.backend), tmp_path_factory.getbasetemp() / "hosts"
        skip_unless_available(backend)
        root.mkdir(exist_ok=True)

        def store_of(name: str, *quants: Quant) -> Store:
            store = random_store(root, MODELS[name], quants or ("f16",))
            if what := lacking(backend, store.packing):
                pytest.skip(f"it does not declare {what}")
            return store

        return store_of

    @property
    def _is_on_device(self) -> bool:
        return isinstance(registry.installed(self.backend), Accelerator)

    def _engine(self, store: Store, hot: int = 99, cached: int = 0, **knobs: Any) -> Engine:
        """`hot` and `cached` count a device's slots."""
        if not self._is_on_device:
            return _open(store, self.backend, **knobs)
        slot = device_slot_bytes(Clustering(store.packing.layouts, knobs.get("cluster_size", 256)))
        sizes = {"vram_size": (hot + cached) * slot, "vram_cache_size": cached * slot}
        return _open(store, "native", accelerator=self.backend, offload="token", **sizes | knobs)

    def _check(
        self, engine: Engine, length: int = _SHORT, steps: tuple[int, ...] = (1, 5, 64)
    ) -> None:
        for step in steps:
            _judge(
                _logits(engine, length, step), _expected(engine.store.folder, length), engine.store
            )

    def test_every_type(self, stores: Stores, quant: Quant) -> None:
        self._check(self._engine(stores("hybrid", quant)))

    def test_types_mix(self, stores: Stores) -> None:
        able = registry.installed(self.backend).capabilities
        self._check(self._engine(stores("hybrid", *able.quants)))

    @pytest.mark.parametrize("name", MODELS)
    def test_every_kind_of_layer(self, stores: Stores, name: str) -> None:
        self._check(self._engine(stores(name)))

    @pytest.mark.parametrize("name", ["windowed", "grouped"])
    def test_a_long_text(self, stores: Stores, name: str) -> None:
        """A KV cache grows, a window's wraps, and a step has several parts."""
        self._check(self._engine(stores(name), chunk_size=600), CONTEXT, (600,))

    @pytest.mark.parametrize("name", ["hybrid", "windowed", "grouped"])
    def test_sequences_share_a_step(self, stores: Stores, name: str) -> None:
        engine, starts = self._engine(store := stores(name), 2, 5), np.array([3, 30, 17])
        sequences = [engine.new_sequence() for _ in starts]
        for sequence, start in zip(sequences, starts, strict=True):
            engine.prefill(_TEXT[:start], sequence)
        buffer = np.zeros((2, round_up(VOCAB, PANEL)), np.float32)
        for step in range(6):
            engine.decode_together({one: _TEXT[one.position] for one in sequences})
            found = np.array([row.copy() for row in engine.all_logits(buffer)])
            _judge(found, _expected(store.folder, _SHORT)[starts + step], store)

    @pytest.mark.parametrize("name", ["hybrid", "windowed", "grouped"])
    def test_a_copy_goes_on_from_a_checkpoint(self, stores: Stores, name: str) -> None:
        engine, other = self._engine(store := stores(name)), _TEXT[:30] + _TEXT[-12:]
        source, copy = engine.sequence, engine.new_sequence()
        source.keep_prefix_of(other)
        engine.prefill(other)
        engine.prefill(_TEXT[:50])
        engine.make_room(_SHORT, copy)
        copy.copy_prefix(source, _TEXT[:_SHORT])
        assert copy.position >= 26, "the checkpoint was not used"
        engine.prefill(_TEXT[copy.position : _SHORT], copy)
        _judge(engine.output(), _expected(store.folder, _SHORT)[-1], store)

    def test_an_abandoned_step_leaves_nothing_behind(self, stores: Stores) -> None:
        class AfterOneLayer(Event):
            looks = 0

            def is_set(self) -> bool:
                self.looks += 1
                return self.looks > 2

        engine = self._engine(stores("hybrid"), 1, 3)
        for length in (3, 20):
            with pytest.raises(AbandonedError):
                engine.prefill(_TEXT[-length:], abandoned=AfterOneLayer())
        self._check(engine, steps=(5,))

    @pytest.mark.parametrize("split", [0, 0.5, 1])
    @pytest.mark.parametrize(("hot", "cached"), [(0, 0), (0, 1), (3, 5)])
    def test_three_tiers(self, stores: Stores, hot: int, cached: int, split: float) -> None:
        """Misses come from the host's hot set, from its cache, and from the disk."""
        if not self._is_on_device:
            pytest.skip("it has no memory of its own")
        knobs = {"split": split, "prefill_split": split, "adaptive_split": split == 0.5}
        knobs |= {"hot_neuron_threshold": 0.4, "cache_size": 100_000, "prefetch_depth": 1}
        for name, size in (("windowed", 32), ("grouped", 64), ("dense", 64)):
            self._check(self._engine(stores(name), hot, cached, cluster_size=size, **knobs))

    @pytest.mark.parametrize("split", [0, 0.5, 1])
    @pytest.mark.parametrize(("hot", "cached"), [(0, 1), (3, 5)])
    def test_two_tiers(self, stores: Stores, hot: int, cached: int, split: float) -> None:
        """The host has pinned every miss, so one token's are guessed, and copied early."""
        if not self._is_on_device:
            pytest.skip("it has no memory of its own")
        knobs = {"split": split, "prefill_split": split, "adaptive_split": split == 0.5}
        for name in ("hybrid", "windowed", "normed", "grouped"):
            self._check(self._engine(stores(name), hot, cached, **knobs), steps=(1,))

    def test_a_cache_of_one_slot_in_every_type(self, stores: Stores, quant: Quant) -> None:
        if not self._is_on_device:
            pytest.skip("it has no memory of its own")
        self._check(
            self._engine(stores("hybrid", quant), 0, 1, hot_neuron_threshold=0), steps=(1, 64)
        )

    def test_layers_that_stay_on_the_cpu(self, stores: Stores) -> None:
        if not self._is_on_device:
            pytest.skip("all of its layers do")
        for name, layers in (("hybrid", (0, 1)), ("normed", (-1,)), ("dense", (0, 1))):
            self._check(self._engine(stores(name), 2, 2, cpu_layers=layers))
