"""What packing a GGUF would gain over reading it in place, without packing it."""

import time

import numpy as np

from pinfer_tune.deploy.store_choice import repeated_reads
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.speed import Measured
from pinfer_tune.model.blocks import PANEL, interleave, panel_bytes
from pinfer_tune.store.layout import Packing
from pinfer_tune.system import native
from pinfer_tune.system.units import MIB, format_size

_PROBE_BYTES = 16 * MIB


def _interleaved_bytes_per_s(packing: Packing) -> float:
    """On one thread, as a reader does it."""
    quant = packing.layout.quant
    size = panel_bytes(quant, packing.model.hidden)
    count = max(native.lib.PT_PIECE_BYTES // size, 1)
    rows = native.allocate(np.uint8, count * PANEL, size // PANEL)
    slots = native.allocate(np.uint8, max(_PROBE_BYTES // rows.nbytes, 1), count, size)
    started = time.thread_time()
    for panels in slots:
        interleave(rows, quant, panels)
    return slots.nbytes / (time.thread_time() - started)


def packing_gain(packing: Packing, params: Params, measured: Measured) -> str:
    """A packed store spares the time that the cores spend on interleaving what is read."""
    if params.hot_neuron_threshold == 1:
        return "The model is read where it lies. It fits, so packing it would gain nothing."
    if sentence := repeated_reads(packing, params):
        return sentence
    read_bytes_per_s = measured.read_bytes_per_token * measured.tokens_per_s
    share = min(read_bytes_per_s / _interleaved_bytes_per_s(packing) / params.threads, 0.5)
    return (
        f"The model is read where it lies. Packing it, with --set layout=packed, would gain about "
        f"{share / (1 - share):.0%} (modelled) for {format_size(packing.packed_bytes)} of disk."
    )
