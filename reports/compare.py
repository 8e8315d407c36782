"""Measures our speed and llama.cpp's in a range of budgets, and writes results.json and results.md.

docs/benchmarks.md has the command and the method. Leave the machine idle while it runs.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
from tables import render
from watching import COMMAND

from pinfer_tune import InputError, Setup, tune
from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.engine.profile import Profile
from pinfer_tune.measure.bandwidth import DEPTHS, storage_bytes_per_s
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.paired import rounds
from pinfer_tune.measure.speed import PROMPT_TOKENS, Passage, measure_fully
from pinfer_tune.store.store import RECORDS
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import GIB, MIB, round_up

HERE = Path(__file__).parent
CONTEXT, HEADLINE_MIB, HEADLINE_TUNING_S = 512, 512, 180
LOG = Reporter(enabled=True)

Run = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    name: str
    gguf: Path
    budgets_mib: tuple[int, ...]
    tokens: int  # timed in memory and at the headline budget
    curve_tokens: int


@dataclass(frozen=True)
class Peer:
    python: str
    gguf: Path

    def call(self, job: Run) -> Any:
        job = {"gguf": str(self.gguf), "threads": this_device().cores} | job
        command = [self.python, str(HERE / "llama_cpp_peer.py")]
        done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
        if done.returncode:
            raise RunError(f"llama.cpp failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout)

    def run(self, passage: Passage, variant: Run) -> Run:
        job = {
            "tokens": passage.tokens,
            "warm_up": passage.warm_up,
            "context": CONTEXT,
            "batch": PROMPT_TOKENS,
            "ffn_ranges": ffn_ranges(self.gguf),
        }
        return {**self.call(job | variant), "variant": variant}


@cache  # reading a GGUF's header takes seconds
def ffn_ranges(path: Path) -> list[list[int]]:
    names = ("ffn_up", "ffn_down", "ffn_gate.", "ffn_gate_exps")
    chosen = (t for t in gguf.GGUFReader(path).tensors if any(name in t.name for name in names))
    return [[int(t.data_offset), int(t.data_offset + t.n_bytes)] for t in chosen]


def ours(deployed: Deployment, passage: Passage) -> Run:
    measured, details = measure_fully(deployed.spec, passage)
    return measured.model_dump() | asdict(details)


def storage(deployed: Deployment) -> Run:
    """The disk at its best depth, on the store itself, in reads of the config's cluster size."""
    store = deployed.prepared.store
    size = store.layout.bytes_of(deployed.spec.params.cluster_size)
    speeds = (
        storage_bytes_per_s(store.file(RECORDS), round_up(size, PAGE), depth, 0.4)
        for depth in DEPTHS
    )
    return {"bytes_per_s": max(speeds), "cluster_bytes": size}


def race(count: int, **contenders: Callable[[], Run]) -> dict[str, list[Run]]:
    results = list(rounds(list(contenders.values()), least=count, most=count))
    return {name: [result[index] for result in results] for index, name in enumerate(contenders)}


def first_token(*args: str) -> Run:
    started = time.perf_counter()
    command = [*COMMAND, "generate", *args, "The capital of France is", "--max-tokens", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        if not process.stdout.read(1):
            raise SystemExit(f"{command} printed nothing")
        elapsed_s = time.perf_counter() - started
        process.stdout.read()
    return {"elapsed_s": elapsed_s}


class Comparison:
    def __init__(self, subject: Subject, options: argparse.Namespace, folder: Path) -> None:
        self._subject, self._options, self._folder = subject, options, folder
        self._peer = Peer(options.peer_python, subject.gguf)
        self._setup = Setup(quant="q4_0", context=CONTEXT, max_kl=0, text=options.text)
        self._whole = deployment(
            subject.name, replace(self._setup, memory_bytes=2 * GIB), LOG, measured=True
        )
        assert self._whole.prepared.profile
        self._text = Profile(self._whole.prepared.profile).evaluation()

    def in_memory(self) -> dict[str, list[Run]]:
        passage = Passage.of(self._text, self._subject.tokens)
        variant = {"rule": None, "repack": True}
        return race(
            self._options.rounds,
            ours=partial(ours, self._whole, passage),
            peer=partial(self._peer.run, passage, variant | {"flash_attention": False}),
            peer_flash=partial(self._peer.run, passage, variant | {"flash_attention": True}),
        )

    def _best_variant(self, budget: int, unlimited: Run) -> Run:
        if unlimited["memory_bytes"] <= budget:
            return dict(unlimited["variant"])
        common = {"repack": False, "flash_attention": False, "memory_bytes": budget}
        passage = Passage.of(self._text, self._subject.curve_tokens // 2)
        pilots = [self._peer.run(passage, common | {"rule": rule}) for rule in ("fixed", "decay")]
        return dict(max(pilots, key=lambda pilot: pilot["tokens_per_s"])["variant"])

    def within(self, budget_mib: int, unlimited: Run, *, headline: bool) -> Run:
        LOG.note(f"== {self._subject.name} in {budget_mib} MiB")
        passage = Passage.of(
            self._text, self._subject.tokens if headline else self._subject.curve_tokens
        )
        contenders = {
            "peer": partial(
                self._peer.run, passage, self._best_variant(budget_mib * MIB, unlimited)
            )
        }
        out, result = str(self._folder / str(budget_mib)), dict[str, Any](budget_mib=budget_mib)
        try:
            time_s = HEADLINE_TUNING_S if headline else self._options.curve_tuning_s
            tuned = tune(
                self._subject.name,
                replace(self._setup, memory_bytes=budget_mib * MIB),
                out=out,
                time_s=time_s,
                progress=True,
            )
        except InputError as refusal:
            return result | {
                "refused": str(refusal),
                "runs": race(self._options.curve_rounds, **contenders),
            }
        deployed = deployment(out, Setup(), LOG)
        contenders["ours"] = partial(ours, deployed, passage)
        result |= tuned.model_dump(include={"params", "speedup", "default", "measured", "search"})
        if not headline:
            return result | {"runs": race(self._options.curve_rounds, **contenders)}

        contenders |= {
            "compute": partial(ours, self._whole, passage),
            "storage": partial(storage, deployed),
        }
        untuned = (
            "--quant",
            "q4_0",
            "--memory",
            f"{budget_mib}MiB",
            "--context",
            str(CONTEXT),
            "--text",
            str(self._options.text),
        )
        starts = race(
            self._options.rounds,
            tuned=partial(first_token, out),
            default=partial(first_token, self._subject.name, *untuned),
        )
        return result | {"runs": race(self._options.rounds, **contenders), "starts": starts}


def kernels(*args: str) -> Any:
    command = [*COMMAND, "kernels", "--backend", "native", "--time", "1s", "--json", *args]
    return json.loads(subprocess.check_output(command))["kernels"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--granite", required=True, type=Path, help="granite's Q4_0 GGUF")
    parser.add_argument("--smollm", required=True, type=Path, help="SmolLM2-1.7B's Q4_0 GGUF")
    parser.add_argument("--text", required=True, type=Path, help="real text")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--curve-rounds", type=int, default=3)
    parser.add_argument("--curve-tuning-s", type=float, default=40)
    parser.add_argument("--only", help="a model to run again, keeping the other's results")
    options = parser.parse_args()
    subjects = {
        "granite": Subject(
            "ibm-granite/granite-3.1-1b-a400m-instruct",
            options.granite,
            (HEADLINE_MIB, 192, 320, 640, 800),
            96,
            36,
        ),
        "SmolLM2-1.7B": Subject(
            "HuggingFaceTB/SmolLM2-1.7B-Instruct", options.smollm, (512, 800, 1088), 30, 9
        ),
    }

    for subject in subjects.values():
        ffn_ranges(subject.gguf)  # fails now, if the file is no GGUF

    results: dict[str, Any] = {
        "date": date.today().isoformat(),
        "device": asdict(this_device()),
        "text": options.text.name,
        "kernels": kernels(),
        "expert_kernels": kernels("--quant", "q4_0", "--hidden", "1024", "--neurons", "16384"),
        "models": json.loads((HERE / "results.json").read_text())["models"] if options.only else {},
    }
    for name in [options.only] if options.only else subjects:
        subject = subjects[name]
        with TemporaryDirectory() as folder:
            comparison = Comparison(subject, options, Path(folder))
            in_memory = comparison.in_memory()
            budgets = [
                comparison.within(
                    mib, in_memory["peer"][0], headline=(name, mib) == ("granite", HEADLINE_MIB)
                )
                for mib in subject.budgets_mib
            ]
        results["models"][name] = {"in_memory": in_memory, "budgets": budgets}
    with atomic_file(HERE / "results.json") as file:
        file.write(json.dumps(results).encode() + b"\n")
    with atomic_file(HERE / "results.md") as file:
        file.write(render(results).encode())


if __name__ == "__main__":
    main()
