"""Random layers whose right answer is known, for checking a backend."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.hooks.backend import SLOTS, Accelerator, Backend, Clusters, Task
from pinfer_tune.model.activations import activate, activate_up
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import (
    BLOCK,
    FLOAT_TYPES,
    WEIGHT_TYPES,
    Blocks,
    Bytes,
    Floats,
    Quant,
    dequantise,
    quantise,
)
from pinfer_tune.system.units import round_up

_EXACT, _QUANTISED = 1e-3, 2e-2  # a layer's relative error at f16, and where inputs may be rounded
_CHECKED_NEURONS, _PROMPT_TOKENS = 128, 19
_MINIMA = {"q4_1": -7.5, "q5_1": -15.5, "q2_k": 1.5, "q4_k": 7.5, "q5_k": 15.5}  # over the scale


def _set_scales(blocks: Blocks, quant: Quant, scale: float) -> None:
    """Gives every block this scale, and a minimum that centres its weights."""
    if quant == "nvfp4":  # the top of an f16
        blocks[..., :4] = max(int(np.float16(scale / 128).view(np.uint16)) >> 7, 1)
    elif quant == "iq1_m":  # spread over the top four bits of four bytes
        bits = int(np.float16(scale).view(np.uint16))
        for index, at in enumerate(range(49, 56, 2)):
            blocks[..., at] = blocks[..., at] & 15 | (bits >> 4 * index & 15) << 4
    else:
        kind = WEIGHT_TYPES[quant]
        halves = np.array([scale, _MINIMA[quant] * scale] if quant in _MINIMA else [scale], "f2")
        first = kind.block_bytes - kind.f16_bytes if kind.f16_last else 0
        blocks[..., first : first + halves.nbytes] = halves.view(np.uint8)


def random_blocks(
    rng: "np.random.Generator", quant: Quant, rows: int, cols: int, size: float
) -> Blocks:
    """Weights of about this size. A type that has no encoder gets random bits."""
    kind = WEIGHT_TYPES[quant]
    if kind.encode:
        return quantise(np.float32(size) * rng.standard_normal((rows, cols), np.float32), quant)
    blocks = rng.integers(0, 256, (rows, -(-cols // kind.block_cols), kind.block_bytes), np.uint8)
    _set_scales(blocks, quant, 1)
    _set_scales(blocks, quant, size / float(dequantise(blocks, quant).std()))
    return blocks


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


@dataclass(frozen=True)
class Case:
    """A random layer, and a random task for it."""

    layout: Layout
    tokens: int = 1
    density: float | None = None  # of the mask, if there is one
    threshold: float = 0
    biases: bool = False
    floors: bool = False
    seed: int = 0

    @cached_property
    def records(self) -> Bytes:
        layout, rng = self.layout, np.random.default_rng(self.seed)
        shape, size = (layout.neurons, layout.hidden), layout.hidden**-0.5
        inward = [random_blocks(rng, quant, *shape, size) for quant in layout.inward_quants]
        rows, cols = shape if layout.record == "neuron" else shape[::-1]
        return layout.join(inward, random_blocks(rng, layout.down_quant, rows, cols, size)).ravel()

    def task(self, max_tokens: int | None = None) -> Task:
        """Its rows past `tokens` hold numbers too, which a backend must leave alone."""
        layout, rng = self.layout, np.random.default_rng(self.seed + 1)
        rows = max_tokens or self.tokens
        inputs: Floats = rng.standard_normal((rows, layout.hidden), np.float32)
        if self.threshold or self.floors:
            # These are exact in 8 bits, so that rounding them moves no neuron across a threshold.
            inputs = np.clip(np.round(32 * inputs), -127, 127).astype(np.float32) / np.float32(32)
            inputs[:, ::BLOCK] = 127 / 32
        scales = rng.choice(np.array([0, 0.4, 1], np.float32), (rows, layout.experts))
        scales[:, 0] = 0.7
        task = Task(inputs, scales, np.zeros(inputs.shape), self.records)
        task.tokens, task.threshold = self.tokens, self.threshold
        if self.density is not None:
            task.mask = rng.random((rows, layout.neurons)) < self.density
        if self.biases:
            task.biases = rng.standard_normal(layout.neurons, np.float32)
            if layout.activation == "clamped_swiglu":  # large enough to meet the clamps
                task.biases, task.up_biases = 5 * task.biases, -5 * np.roll(task.biases, 1)
        if self.floors:
            task.floors = rng.random((2, layout.neurons), np.float32)
        return task

    def expected(self, task: Task) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The outputs and the activations, by the formula in Task's docstring."""
        layout, weights = self.layout, self.layout.unpack(self.records)
        x: NDArray[Any] = task.inputs[: task.tokens].astype(np.float64)
        scales = task.scales[: task.tokens].repeat(layout.expert_neurons, axis=1)
        floors = (0, 0) if task.floors is None else task.floors
        gate = x @ (weights.up if weights.gate is None else weights.gate).T
        a = activate(layout.activation, gate + (0 if task.biases is None else task.biases))
        a *= (np.abs(a) > task.threshold) & (np.abs(scales * a) > floors[0])
        if task.mask is not None:
            a *= task.mask[: task.tokens]
        if layout.gated:
            up = x @ weights.up.T + (0 if task.up_biases is None else task.up_biases)
            a *= activate_up(layout.activation, up)
        a *= np.abs(scales * a) > floors[1]
        return (scales * a @ weights.down).astype(np.float64), a.astype(np.float64)

    def clusters(self, size: int) -> Clusters:
        """All of the layer, in the slots."""
        layout, width = self.layout, self.layout.expert_neurons
        return np.array(
            [
                [SLOTS, layout.bytes_of(first), first, min(size, end - first)]
                for end in range(width, layout.neurons + 1, width)
                for first in range(end - width, end, size)
            ]
        )

    def run(self, backend: Backend, cluster_size: int, threads: int, seed: int = 0) -> Task:
        """Submits the clusters in a random order and grouping, some pinned and some lent."""
        rng, task = np.random.default_rng(seed), self.task()
        if not isinstance(backend, Accelerator):
            task.activations = np.zeros((self.tokens, self.layout.neurons), np.float32)
        compute = backend.open(self.layout, self.tokens, threads)
        clusters = self.clusters(cluster_size)
        pinned = rng.random(len(clusters)) < (1 if backend.capabilities.pinned_only else 0.5)
        clusters[pinned, 0] = compute.pin(self.records.copy())
        for batch in np.array_split(rng.permutation(clusters), rng.integers(1, 5)):
            if len(batch):
                compute.submit(task, batch)
            if rng.random() < 0.5:
                compute.wait()
        compute.wait()
        return task

    def fault(self, task: Task) -> str | None:
        """What is wrong with the task's results, if they are outside the tolerance."""
        allowed = _EXACT if set(self.layout.quants) <= FLOAT_TYPES else _QUANTISED
        results = {"outputs": task.outputs, "activations": task.activations}
        for (name, found), expected in zip(results.items(), self.expected(task), strict=True):
            error = 0 if found is None else relative_error(found[: task.tokens], expected)
            if not error <= allowed:
                return f"a layer's {name} have a relative error of {error:.2g}, over {allowed:g}"
        return None


def spot_check(backend: Backend, layout: Layout, threads: int) -> str | None:
    """Tries one token, batches and thresholds on a small layer, and describes the first fault."""
    able, neurons = backend.capabilities, round_up(_CHECKED_NEURONS, layout.record_neurons)
    small = replace(layout, experts=min(layout.experts, 2), expert_neurons=neurons)
    batch = Case(small, 5, 0.5 if able.masks else None, biases=able.biases)
    size = max(BLOCK, layout.record_neurons)
    cases = (
        Case(small),
        batch,
        Case(small, _PROMPT_TOKENS),
        Case(small, threshold=0.3, floors=able.floors),
    )
    faults = (case.fault(case.run(backend, size, threads)) for case in cases)
    return next(filter(None, faults), None)
