"""A plugin of made-up backends: some of known speed, and some with a fault.

All compute with the native kernels. MADE_UP in the environment names those that are offered.
"""

import ctypes
import os
import time
from pathlib import Path
from unittest.mock import patch

from pinfer_tune.backends.native import NativeBackend

from pinfer_tune.plugin import Processor, hookimpl
from pinfer_tune.system import native

CHECKED_NEURONS = 128  # the size of a spot check's layer


class WallClock:
    now = staticmethod(time.perf_counter)

    def sleep_until(self, moment):
        time.sleep(max(moment - self.now(), 0))


class _Paced:
    def __init__(self, backend, inner):
        self._backend, self._inner, self._due = backend, inner, 0
        self.pin = inner.pin

    def submit(self, task, clusters):
        backend, work = self._backend, int(clusters[:, 3].sum()) * task.tokens
        neuron_s = backend.neuron_s if task.tokens == 1 else backend.prompt_neuron_s
        self._due = max(self._due, backend.clock.now()) + backend.call_s + work * neuron_s
        backend.work += work
        self._inner.submit(task, clusters)

    def wait(self):
        self._inner.wait()
        self._backend.clock.sleep_until(self._due)


class PacedCpu(NativeBackend):
    """Takes `neuron_s` for each neuron that it is given, and counts them in `work`."""

    name, clock = "paced_cpu", WallClock()

    def __init__(self, neuron_s=0.0, prompt_neuron_s=None, call_s=0.0):
        self.neuron_s, self.call_s, self.work = neuron_s, call_s, 0
        self.prompt_neuron_s = neuron_s if prompt_neuron_s is None else prompt_neuron_s

    def open(self, layout, max_tokens, threads):
        return _Paced(self, super().open(layout, max_tokens, 1))


class Card(NativeBackend):
    """A made-up GPU. It has the best instruction set, whatever the CPU's backend has."""

    name, shares_memory = "card", True

    def processor(self):
        return Processor("gpu", "made-up", 1 << 30, self.shares_memory)

    def describe(self):
        return str(self.processor())

    def neuron_bytes(self, layout):
        return layout.record_bytes / layout.record_neurons

    def scratch_bytes(self, layout, max_tokens, threads):
        return super().scratch_bytes(layout, max_tokens, 1)

    def open(self, layout, max_tokens, threads):
        best = native.own(native.lib.pt_cpu_create(1, 0), native.lib.pt_cpu_destroy)
        with patch.object(native, "cpu", lambda threads: best):  # a pool that is not the CPU's
            return super().open(layout, max_tokens, 1)


class OtherCard(Card):
    name = "other_card"


class PacedCard(PacedCpu, Card):
    name = "paced_card"


class Sluggish(PacedCard):
    name = "sluggish"

    def __init__(self):
        super().__init__(neuron_s=2e-5)


class Wrong(Card):
    name = "wrong"

    def open(self, layout, max_tokens, threads):
        compute = super().open(layout, max_tokens, threads)
        if self.skips(layout):
            compute.submit = lambda task, clusters: None  # and so it is very fast
        return compute

    def skips(self, layout):
        return True


class Sly(Wrong):
    """It passes the spot check."""

    name = "sly"

    def skips(self, layout):
        return layout.expert_neurons != CHECKED_NEURONS


class Full(Card):
    """It has less memory than it says."""

    name = "full"

    def open(self, layout, max_tokens, threads):
        def pin(records):
            if len(records) > layout.bytes_of(2 * CHECKED_NEURONS):
                raise MemoryError
            return fitting(records)

        compute = super().open(layout, max_tokens, threads)
        fitting, compute.pin = compute.pin, pin
        return compute


class Crashing(Card):
    name = "crashing"

    def processor(self):
        ctypes.string_at(0)


@hookimpl
def pinfer_tune_backends():
    offered = os.environ.get("MADE_UP", "").split()
    kinds = (Card, OtherCard, Sluggish, Wrong, Sly, Full, Crashing)
    return [kind() for kind in kinds if kind.name in offered]


def source():
    return Path(__file__).read_text()
