"""Measures one GGUF from its first token to its speed, and writes headline.json and headline.md.

Each result is saved as it comes, under the model's name. docs/benchmarks.md has the commands and
the method. Leave the machine idle while it runs.
"""

import argparse
import os
import resource
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from itertools import count
from pathlib import Path

from compare import LOG, Run, race
from families import SPARE_BYTES, empty_cache
from headline_tables import render
from saved import add_result
from watching import watch

from pinfer_tune import Setup
from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.speed import Passage, measure
from pinfer_tune.system.files import read_text
from pinfer_tune.system.units import parse_size

CASES = ("first-token", "streaming", "in-memory")
PROMPT = "Explain in two sentences why the sky is blue, and why sunsets are red."
WARM_UP_TOKENS, TEXT_BYTES = 32, 40_000
_SECTOR_BYTES = 512


def _written_bytes() -> int:
    """By all the processes that this one has waited for, as the kernel counts them."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * _SECTOR_BYTES


def _generate(options: argparse.Namespace) -> Run:
    with options.gguf.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    setup, before = ("--memory", options.memory, "--context", options.context), _written_bytes()
    run = watch("generate", options.gguf, PROMPT, "--max-tokens", 1, *setup)
    peaks = {"largest_bytes": run.largest_bytes, "together_bytes": max(run.together_bytes)}
    return peaks | {"elapsed_s": run.elapsed_s, "written_bytes": _written_bytes() - before}


def first_token(options: argparse.Namespace) -> Run:
    """Each round starts as a new installation does, with nothing remembered."""
    runs: dict[str, list[Run]] = {"first": [], "later": []}
    for _ in range(options.rounds):
        with empty_cache(options.gguf.parent):
            for found in runs.values():
                found.append(_generate(options))
    return {"runs": runs}


def _decode(spec: EngineSpec, passages: Iterator[Passage]) -> Run:
    return measure(spec, next(passages)).model_dump(mode="json")


def _seconds_to_open(spec: EngineSpec) -> float:
    started, engine = time.perf_counter(), open_engine(spec)
    elapsed_s = time.perf_counter() - started
    del engine
    return elapsed_s


def _open_and_decode(spec: EngineSpec, passages: Iterator[Passage]) -> Run:
    return _decode(spec, passages) | {"open_s": _seconds_to_open(spec)}


def _layouts(options: argparse.Namespace, memory_bytes: int) -> dict[str, Deployment]:
    setup = Setup(memory_bytes=memory_bytes, context=options.context, store_dir=options.store_dir)
    return {
        layout: deployment(str(options.gguf), replace(setup, knobs={"layout": layout}), LOG)
        for layout in ("in_place", "packed")
    }


def _race(options: argparse.Namespace, sides: dict[str, Deployment], *, opening: bool) -> Run:
    """In each round, every side decodes the same next passage, in a fresh process."""
    store, length = sides["in_place"].prepared.store, WARM_UP_TOKENS + options.tokens
    tokens = store.load_tokenizer().encode(read_text(options.text, first_bytes=TEXT_BYTES))

    def passages() -> Iterator[Passage]:
        for start in count(0, length):
            own = tuple(tokens[start : start + length])
            yield Passage(own, WARM_UP_TOKENS, own)

    run = _open_and_decode if opening else _decode
    contenders = {name: partial(run, side.spec, passages()) for name, side in sides.items()}
    return {
        "runs": race(options.rounds, **contenders),
        "params": {name: side.spec.params.model_dump() for name, side in sides.items()},
        "tokens": options.tokens,
        "packed_bytes": sides["packed"].prepared.store.packing.packed_bytes,
    }


def streaming(options: argparse.Namespace) -> Run:
    sides = _layouts(options, options.memory)
    sides["released"] = deployment(str(options.released), Setup(), LOG)
    return _race(options, sides, opening=False)


def in_memory(options: argparse.Namespace) -> Run:
    memory_bytes = options.gguf.stat().st_size + SPARE_BYTES
    return _race(options, _layouts(options, memory_bytes), opening=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="what the tables call the model; say if it is synthetic")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--memory", type=parse_size, required=True)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--text", type=Path, required=True, help="real text")
    parser.add_argument("--released", type=Path, help="a folder that the first release tuned")
    parser.add_argument("--store-dir", type=Path, help="that release's, to spare a second store")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=64, help="timed in each run")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()
    if "streaming" in options.cases and not options.released:
        parser.error("streaming needs --released")

    facts = {"date": date.today().isoformat(), "device": asdict(this_device())}
    facts |= {"memory_bytes": options.memory, "context": options.context}
    facts |= {"file_bytes": options.gguf.stat().st_size}
    measures = dict(zip(CASES, (first_token, streaming, in_memory), strict=True))
    for case in options.cases:
        LOG.note(f"== {case}")
        found = measures[case](options) | facts
        add_result(options.out / "headline.json", options.name, case, found, render)


if __name__ == "__main__":
    main()
