"""Times a whole model at several sizes of --vram, each in turns with the CPU alone."""

import gc
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from synthetic_gguf import english
from tables import Run

from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.hooks import registry
from pinfer_tune.measure.checking import relative_error
from pinfer_tune.measure.paired import rounds
from pinfer_tune.measure.speed import DecodeLimit, decode
from pinfer_tune.measure.timeline import Timeline
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.progress import Reporter

THREADS, CONTEXT = 8, 4096
PROMPT_TOKENS, ANSWER_TOKENS = 2048, 96
_MOST_ERROR = 0.1  # of a typical token's logits; both sides round, and so may choose other experts


class _Side:
    """An engine with the default knobs. Each of its requests is the next stretch of one text."""

    def __init__(self, model: Path, backend: str, vram_bytes: int | None = None) -> None:
        knobs = {"threads": THREADS}
        setup = Setup(
            vram_bytes=vram_bytes,
            context=CONTEXT,
            backend=backend,
            knobs=knobs,
            store_dir=model.parent,
        )
        self.spec = deployment(str(model), setup, Reporter()).spec
        self.answers: list[list[Floats]] = []

    def open(self) -> None:
        self.engine: Engine = open_engine(self.spec)
        self._text = self.engine.store.load_tokenizer().encode(english())
        self.request(-1, PROMPT_TOKENS if self.spec.params.accelerator else ANSWER_TOKENS)

    def request(self, number: int, prompt_tokens: int = PROMPT_TOKENS) -> Run:
        start, engine = (number + 1) * CONTEXT, self.engine
        prompt, answer = np.split(
            self._text[start:][: prompt_tokens + ANSWER_TOKENS], [prompt_tokens]
        )
        engine.sequence.reset()
        started = time.perf_counter()
        engine.prefill(prompt.tolist())
        engine.output()
        prompt_s, before, logits = time.perf_counter() - started, engine.counters(), list[Floats]()
        with Timeline(engine, self.spec.backend) as timeline:
            answer_s = sum(decode(engine, answer.tolist(), DecodeLimit(), logits))
        self.answers.append(logits)
        counters = engine.counters() - before
        return {
            "tokens_per_s": ANSWER_TOKENS / answer_s,
            "prefill_tokens_per_s": prompt_tokens / prompt_s,
            "read_bytes": counters.read_bytes,
            "host_clusters_per_token": counters.pinned_hits / ANSWER_TOKENS,
            "accelerator_share": timeline.accelerator_share,
        }


def _point(cpu: _Side, model: Path, backend: str, vram_bytes: int, count: int) -> Run:
    host, gpu = registry.device_host(backend), _Side(model, backend, vram_bytes)
    assert host
    free = host.free_bytes()
    gpu.open()
    runs, errors = [], list[float]()
    for number in range(count):
        sides = [partial(side.request, number) for side in (gpu, cpu)]
        runs += rounds(sides, least=1, most=1, seed=number)
        errors += map(relative_error, gpu.answers[-1], cpu.answers[-1])
    if not np.median(errors) < _MOST_ERROR:
        raise SystemExit(
            f"the logits on {backend} differ from the CPU's by {np.median(errors):.2g}"
        )
    ffn, left = gpu.engine.store.architecture.ffns, host.free_bytes()
    return {
        "vram_bytes": vram_bytes,
        "used_bytes": free and left and free - left,
        "params": gpu.spec.params.model_dump(),
        "clusters_per_token": sum(one.top_k for one in ffn),
        "logits_error": float(np.median(errors)),
        "gpu": [pair[0] for pair in runs],
        "cpu": [pair[1] for pair in runs],
    }


def measure(model: Path, backend: str, points: Sequence[tuple[int, int]]) -> Iterator[Run]:
    """Each point is a --vram, with its number of rounds."""
    cpu = _Side(model, "native")
    cpu.open()
    for vram_bytes, count in points:
        yield _point(cpu, model, backend, vram_bytes, count)
        gc.collect()
