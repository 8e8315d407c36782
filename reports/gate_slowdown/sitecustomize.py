"""Injects a known slowdown for gate_configs.py, which puts this folder on PYTHONPATH.

In the gate's workers, each token of the config in the folder SLOWED_CONFIG is followed by a busy
wait of a tenth of the time that it took. The product knows nothing of this.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

SLOWDOWN = 0.1


def _slow_down(engine: Any) -> None:
    decode, output = engine.decode, engine.output
    starts: list[float] = []

    def timed_decode(*arguments: Any) -> None:
        starts[:] = [time.perf_counter()]
        decode(*arguments)

    def late_output(*arguments: Any) -> Any:
        logits, now = output(*arguments), time.perf_counter()
        until = now + SLOWDOWN * (now - starts.pop()) if starts else now
        while time.perf_counter() < until:
            pass
        return logits

    engine.decode, engine.output = timed_decode, late_output


def _inject(folder: Path) -> None:
    from pinfer_tune.engine import assembly

    open_engine = assembly.open_engine

    def open_slowed(spec: assembly.EngineSpec, **options: Any) -> Any:
        engine = open_engine(spec, **options)
        if spec.profile and spec.profile.parent.samefile(folder):
            _slow_down(engine)
        return engine

    assembly.open_engine = open_slowed  # type: ignore[assignment]


if any("pinfer_tune.system.worker" in argument for argument in sys.orig_argv):
    _inject(Path(os.environ["SLOWED_CONFIG"]))
