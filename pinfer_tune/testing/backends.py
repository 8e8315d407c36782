"""Checks a backend's cluster compute on random layers."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import ClassVar

import numpy as np
import pytest

from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Accelerator, Backend, Capabilities, Task
from pinfer_tune.measure.checking import Case
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import BLOCK, K_BLOCK, WEIGHT_TYPES

_LONG_LAYER = 8192 + K_BLOCK  # neurons


def _formats(able: Capabilities) -> Iterator[Layout]:
    """Each type in each kind of record, with sizes that fill no block, panel or group."""
    for quant, record in product(able.quants, able.records):
        layout = Layout(quant, record, able.activations[0], True, 300, 3, 160)
        if record not in WEIGHT_TYPES[quant].records:
            continue
        if WEIGHT_TYPES[quant].block_cols == BLOCK:
            yield layout if record == "tile" else replace(layout, expert_neurons=149)
        else:
            yield replace(layout, hidden=K_BLOCK, expert_neurons=2 * K_BLOCK, tile_neurons=K_BLOCK)


def _layouts(able: Capabilities) -> Iterator[Layout]:
    for layout, activation in product(_formats(able), able.activations):
        yield replace(layout, activation=activation)
    for layout in _formats(able):
        yield replace(layout, gated=False, activation=able.activations[-1], experts=1)


def _name(layout: Layout) -> str:
    return f"{layout.quant}-{layout.record}-{layout.activation}" + "-ungated" * (not layout.gated)


def _judge(case: Case, task: Task) -> None:
    if fault := case.fault(task):
        pytest.fail(f"{fault}, for {case}")


def skip_unless_available(backend: Backend) -> None:
    if reason := backend.unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class BackendSuite:
    """Checks all that a backend declares, against the formula in `Task`.

    An unavailable backend is skipped, except where the environment variable CI is set.
    """

    backend: ClassVar[str | Backend]  # an installed one's name, or the object

    def _backend(self) -> Backend:
        named = self.backend
        return registry.installed(named) if isinstance(named, str) else named

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        for name, layouts in (("layout", _layouts), ("records", _formats)):
            if name in metafunc.fixturenames:
                metafunc.parametrize(name, list(layouts(self._backend().capabilities)), ids=_name)

    @pytest.fixture
    def subject(self) -> Backend:
        skip_unless_available(self._backend())
        return self._backend()

    def _threads(self) -> int:
        return 0 if isinstance(self._backend(), Accelerator) else 2

    def _check(self, case: Case, records: int = 2, threads: int | None = None) -> None:
        size, threads = records * case.layout.record_neurons, threads or self._threads()
        _judge(case, case.run(self._backend(), size, threads, seed=records))

    def test_every_precision_and_activation(self, subject: Backend, layout: Layout) -> None:
        self._check(Case(layout))

    def test_every_cluster_size(self, subject: Backend, records: Layout) -> None:
        for size in (1, 2, 3, 7, 64, records.expert_neurons):
            self._check(Case(records), size)

    def test_batches(self, subject: Backend, records: Layout) -> None:
        for tokens in (2, 5, 37, 256):
            self._check(Case(records, tokens))

    def test_empty_partial_and_full_masks(self, subject: Backend, records: Layout) -> None:
        if not subject.capabilities.masks:
            pytest.skip("it declares no masks")
        for tokens, density in product((1, 6), (0, 0.1, 0.5, 1)):
            self._check(Case(records, tokens, density))

    def test_ragged_and_wide_shapes(self, subject: Backend, records: Layout) -> None:
        coarse = WEIGHT_TYPES[records.quant].block_cols > BLOCK
        for hidden in (3 * K_BLOCK,) if coarse else (BLOCK - 7, 2053):
            self._check(Case(replace(records, hidden=hidden, experts=2)))

    def test_a_layer_of_real_length(self, subject: Backend, records: Layout) -> None:
        """In one call, as in decoding: a kernel may divide a long list in ways of its own."""
        case = Case(replace(records, experts=1, expert_neurons=_LONG_LAYER))
        task, clusters = case.task(), case.clusters(K_BLOCK)
        compute = subject.open(case.layout, case.tokens, self._threads())
        clusters[:, 0] = compute.pin(case.records.copy())
        compute.submit(task, clusters)
        compute.wait()
        _judge(case, task)

    def test_ways_of_skipping_combine(self, subject: Backend, records: Layout) -> None:
        able = subject.capabilities
        if not able.masks:
            pytest.skip("it declares no masks")
        for tokens in (1, 6):
            self._check(Case(records, tokens, 0.5, 0.3, able.biases, able.floors))

    def test_a_threshold(self, subject: Backend, records: Layout) -> None:
        self._check(Case(records, 3, threshold=0.6))

    def test_biases(self, subject: Backend, records: Layout) -> None:
        if not subject.capabilities.biases:
            pytest.skip("it declares no biases")
        self._check(Case(records, 3, biases=True))

    def test_floors(self, subject: Backend, records: Layout) -> None:
        if not subject.capabilities.floors:
            pytest.skip("it declares no floors")
        self._check(Case(records, 3, floors=True))

    def _check_mixed(self, records: Layout, part: str) -> None:
        quants = self._backend().capabilities.quants
        other = next(quant for quant in quants[::-1] if quant != records.quant)
        sizes = {"hidden": K_BLOCK, "expert_neurons": K_BLOCK, "tile_neurons": K_BLOCK}
        self._check(Case(replace(records, **{part: other}, **sizes), 3))  # type: ignore[arg-type]

    def test_down_in_another_type(self, subject: Backend, records: Layout) -> None:
        if not subject.capabilities.mixed_types or records.record != "tile":
            pytest.skip("it declares no mixed types, which only tiles have")
        self._check_mixed(records, "other_down")

    def test_the_gate_in_another_type(self, subject: Backend, records: Layout) -> None:
        if not subject.capabilities.mixed_gate or records.record != "tile":
            pytest.skip("it declares no mixed gate, which only tiles have")
        self._check_mixed(records, "other_gate")

    def test_every_number_of_threads(self, subject: Backend, records: Layout) -> None:
        on_cpu = not isinstance(subject, Accelerator)
        for threads in (1, 3) if on_cpu else subject.capabilities.work_group_sizes or (0,):
            self._check(Case(records, 3), threads=threads)

    def test_layers_and_calls_keep_apart(self, subject: Backend, records: Layout) -> None:
        """As the engine does: one task for each layer, refilled, with fewer tokens than rows."""
        rows, rng = 8, np.random.default_rng(0)
        cases = [Case(records, seed=seed) for seed in (10, 20)]
        compute = subject.open(records, rows, self._threads())
        handles = [compute.pin(case.records.copy()) for case in cases]
        tasks = [case.task(rows) for case in cases]
        for tokens, (case, handle, task) in product(
            (7, 1, 3), zip(cases, handles, tasks, strict=True)
        ):
            task.inputs[:], task.outputs[:], task.tokens = rng.permutation(task.inputs), 1, tokens
            clusters = case.clusters(records.record_neurons)
            clusters[:, 0] = handle
            compute.submit(task, clusters)
            clusters[:] = -1  # the caller may reuse them at once
            compute.wait()
            compute.wait()
            task.outputs -= 1  # they are added to
            _judge(case, task)
            assert not task.outputs[tokens:].any(), "it wrote past the task's tokens"

    def test_only_the_submitted_clusters_count(self, subject: Backend, records: Layout) -> None:
        """A hot set has gaps, so a cluster's offset says nothing about its neurons."""
        case, step = Case(records, 2), records.record_neurons
        task, hot = case.task(), case.clusters(step)[::2]
        compute = subject.open(records, case.tokens, self._threads())
        hot[:, 0] = compute.pin(case.records.reshape(-1, records.record_bytes)[::2].flatten())
        hot[:, 1] //= 2
        compute.submit(task, hot[1:])
        compute.wait()
        kept = np.isin(np.arange(records.neurons) // step * step, hot[1:, 2])
        task.mask = np.tile(kept, (case.tokens, 1))
        _judge(case, task)

    def test_it_describes_itself(self, subject: Backend, records: Layout) -> None:
        assert subject.describe(), "describe() says nothing"
        few, many = (subject.scratch_bytes(records, n, self._threads()) for n in (1, 256))
        assert 0 <= few <= many, "scratch_bytes() is negative, or less for more tokens"
        if isinstance(subject, Accelerator):
            assert subject.processor().kind in ("gpu", "npu", "cpu", "unknown")
            assert subject.neuron_bytes(records) > 0
