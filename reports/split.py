"""Times the scheduler between two emulated backends of known speed, and writes split.md.

The backends are the tests' own: each sleeps for a set time for every neuron that it is given.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from tabulate import tabulate

from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.timeline import Timeline
from pinfer_tune.system.atomic import atomic_file

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from made_up import PacedCard, PacedCpu
from support import engine_for, make_checkpoint, pack

NEURONS, LAYERS, TOKENS, CPU_NEURON_S, NEAR = 4096, 4, 40, 8e-6, 0.1
SHARED = {"accelerator": PacedCard.name, "vram_size": 1 << 30, "shared_size": 1 << 30}


class Pair:
    """An engine on the two backends. Its split starts at a half."""

    def __init__(self, store: Any, cpu_s: float, card_s: float) -> None:
        self.cpu, self.card = PacedCpu(cpu_s), PacedCard(card_s)
        plugin = registry.Plugin(
            "made_up", "tests", {"backends": {b.name: b for b in (self.cpu, self.card)}}
        )
        with patch.object(registry, "plugins", return_value=[*registry.plugins(), plugin]):
            self.engine = engine_for(store, self.cpu.name, threads=1, **SHARED)

    @property
    def ideal(self) -> float:
        return self.cpu.neuron_s / (self.cpu.neuron_s + self.card.neuron_s)

    def token(self) -> tuple[float, float]:
        """The accelerator's share and the token's time, each over its ideal."""
        self.engine.sequence.reset()
        self.card.work, started = 0, time.perf_counter()
        self.engine.decode(1)
        seconds, work = time.perf_counter() - started, self.ideal * NEURONS * LAYERS
        return self.card.work / work, seconds / (work * self.card.neuron_s)

    def settle(self) -> list[str]:
        shares, times = zip(*(self.token() for _ in range(TOKENS)), strict=True)
        off = [index + 1 for index, share in enumerate(shares) if abs(share - 1) > NEAR]
        return [
            f"{self.ideal:.1%}",
            f"{self.ideal * statistics.median(shares[TOKENS // 2 :]):.1%}",
            str(max(off, default=0)),
            f"{statistics.median(times[TOKENS // 2 :]):.2f}x",
        ]

    def overlap(self, trace: Path) -> str:
        """The share of the accelerator's time in which the CPU worked too, from the timeline."""
        with Timeline(self.engine, self.cpu.name, keep_spans=True) as timeline, timeline.token():
            self.token()
        timeline.write(trace)
        events = json.loads(trace.read_text())["traceEvents"]
        ours, theirs = (
            [(e["ts"], e["ts"] + e["dur"]) for e in events if e["name"] == f"{side}'s share"]
            for side in ("CPU", "accelerator")
        )
        both = sum(min(a[1], b[1]) - max(a[0], b[0]) for a, b in zip(ours, theirs, strict=True))
        return f"{both / sum(end - start for start, end in theirs):.0%}"


def main(folder: Path) -> None:
    sizes = {"intermediate_size": NEURONS, "num_hidden_layers": LAYERS}
    store, rows = pack(make_checkpoint(folder / "model", **sizes), folder), []
    for faster in (0.25, 1, 3, 10):
        pair = Pair(store, CPU_NEURON_S, CPU_NEURON_S / faster)
        rows.append([f"Starts at {faster:g}x", *pair.settle(), pair.overlap(folder / "trace")])
    for side, name in (("cpu", "the CPU's"), ("card", "its own")):
        pair = Pair(store, CPU_NEURON_S, CPU_NEURON_S / 2)
        pair.settle()
        getattr(pair, side).neuron_s *= 2
        rows.append([f"2x, then {name} halves", *pair.settle(), pair.overlap(folder / "trace")])
    headers = [
        "Accelerator's speed over the CPU's", "Ideal share", "Share reached",
        f"Tokens until it stays within {NEAR:.0%}", "Token's time over the ideal", "Overlap",
    ]  # fmt: skip
    text = (
        f"# The split (emulated)\n\nWritten by `reports/split.py` on {this_device().cpu}. Both "
        "backends are **emulated**, so this measures the scheduler, and no accelerator. "
        "[The method](../docs/benchmarks.md#the-split).\n\n"
        f"{tabulate(rows, headers, 'github', disable_numparse=True)}\n"
    )
    with atomic_file(Path(__file__).with_suffix(".md")) as file:
        file.write(text.encode())


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
