"""Measures the large families at their real shapes, and writes families.json and families.md.

Each result is saved as it comes, and is not measured again without --again. docs/benchmarks.md has
the command and the method. Leave the machine idle while it runs.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import date
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import synthetic_gguf
from compare import LOG, Peer, Run
from families_speed import Effort, measure_speed
from families_tables import render
from model_shapes import CONFIGS
from synthetic_gguf import RECIPES, full_layers
from watching import COMMAND, watch

from pinfer_tune import InputError
from pinfer_tune.measure.device import available_memory, this_device
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.files import read_text
from pinfer_tune.system.units import GIB, format_size, parse_size

CASES = ("dry-run", "memory", "speed")
SYNTHETIC = ("Qwen3.6-35B-A3B", "gpt-oss-20b", "Gemma-4-26B-A4B")
LARGEST = [name for name in CONFIGS if name not in RECIPES or name == "Gemma-4-26B-A4B"]
BUDGET_BYTES, CONTEXT, BENCH_TOKENS = 4 * GIB, 8192, 48
# A third of it is held out. With under 512 tokens there, the profile would generate the rest.
TEXT_BYTES = 8400
SPARE_BYTES = 2 * GIB  # beside the weights of a model that is wholly in memory


@contextmanager
def empty_cache(root: Path) -> Iterator[Path]:
    """A new folder, which also takes the stores and all else that pinfer-tune remembers."""
    with TemporaryDirectory(dir=root) as name:
        folder = Path(name).absolute()
        with patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")):
            yield folder


def dry_run(*args: object) -> Run:
    """It prints its plan even where the model does not fit, and then ends with status 2."""
    command, started = [*COMMAND, "run", *map(str, args), "--dry-run"], time.perf_counter()
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    if not done.stdout:
        raise RunError(done.stderr.strip())
    return {**json.loads(done.stdout), "elapsed_s": time.perf_counter() - started}


def plan_from_config(model: str, root: Path) -> Run:
    with empty_cache(root) as folder:
        (folder / "model").mkdir()
        (folder / "model" / "config.json").write_text(json.dumps(CONFIGS[model]))
        plan = dry_run(folder / "model")
    kept = ("elapsed_s", "least_memory_bytes", "store_bytes", "quant", "context")
    return {key: plan[key] for key in kept}


def measure_memory(gguf: Path, text: str, budget_bytes: int) -> Run:
    (short := gguf.with_name("text.txt")).write_text(text, "utf-8")
    setup = ("--memory", budget_bytes, "--context", CONTEXT, "--text", short)
    first = watch("generate", gguf, "The capital of France is", *setup, "--max-tokens", 4)
    later = watch("bench", gguf, *setup, "--tokens", BENCH_TOKENS)
    kept = ("tokens_per_s", "prefill_tokens_per_s", "read_bytes_per_token", "hit_rate", "params")
    result = {key: later.output[key] for key in kept}
    for name, run in (("first", first), ("later", later)):
        peaks = {"together_bytes": max(run.together_bytes), "largest_bytes": run.largest_bytes}
        result[name] = peaks | {"elapsed_s": run.elapsed_s}
    least = dry_run(gguf, *setup)["least_memory_bytes"]
    return result | {"budget_bytes": budget_bytes, "context": CONTEXT, "least_memory_bytes": least}


def size_bytes(model: str, layers: int) -> int:
    return sum(tensor.size_bytes for tensor in synthetic_gguf.tensors(model, layers))


def layers_that_fit(model: str) -> int:
    period, room = RECIPES[model].period, available_memory() - SPARE_BYTES
    counts = range(period, full_layers(model) + 1, period)
    return max((count for count in counts if size_bytes(model, count) <= room), default=period)


class Report:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._path = options, options.out / "families.json"
        saved = json.loads(self._path.read_text()) if self._path.exists() else {}
        self._results: dict[str, dict[str, Run]] = {case: saved.get(case, {}) for case in CASES}
        self.failures = list[str]()

    def _models(self, case: str, usual: list[str], possible: list[str]) -> list[str]:
        options = self._options
        asked = [model for model in options.only or usual if model in possible]
        wanted = asked if case in options.cases else []
        return [model for model in wanted if options.again or model not in self._results[case]]

    def save(self) -> None:
        with atomic_file(self._path) as file:
            file.write(json.dumps(self._results).encode() + b"\n")
        with atomic_file(self._path.with_suffix(".md")) as file:
            file.write(render(self._results).encode())

    def _record(self, case: str, model: str, measure: Callable[[], Run], facts: Run) -> None:
        """One that fails does not stop the others."""
        LOG.note(f"== {case}: {model}")
        started = time.perf_counter()
        try:
            result = measure()
        except (InputError, RunError, subprocess.CalledProcessError) as error:
            self.failures.append(f"{case}: {model}: {error}")
            LOG.note(f"Failed: {error}")
            return
        where = {"date": date.today().isoformat(), "device": asdict(this_device())}
        self._results[case][model] = result | facts | where
        self.save()
        LOG.note(f"That took {time.perf_counter() - started:.0f} s.")

    def plan_configs(self) -> None:
        for model in self._models("dry-run", LARGEST, list(CONFIGS)):
            self._record("dry-run", model, partial(plan_from_config, model, self._options.dir), {})

    def run_files(self) -> None:
        """Cases with the same number of layers share a file and its store."""
        options, files = self._options, dict[tuple[str, int], list[str]]()
        for case, most_layers in (("memory", full_layers), ("speed", layers_that_fit)):
            for model in self._models(case, list(SYNTHETIC), list(RECIPES)):
                period = RECIPES[model].period
                layers = max(options.layers // period, 1) * period if options.layers else None
                layers = min(layers or most_layers(model), full_layers(model))
                files.setdefault((model, layers), []).append(case)
        for (model, layers), cases in files.items():
            needed = 2 * size_bytes(model, layers) + GIB
            if needed > shutil.disk_usage(options.dir).free:
                self.failures.append(f"{model} needs {format_size(needed)} in {options.dir}")
                continue
            with empty_cache(options.dir) as folder:
                self._run_file(folder / "synthetic.gguf", model, layers, cases)

    def _run_file(self, gguf: Path, model: str, layers: int, cases: list[str]) -> None:
        options = self._options
        text = read_text(options.text, first_bytes=TEXT_BYTES)
        LOG.note(f"== Writing {model} with {layers} layers")
        synthetic_gguf.write(gguf, model, layers, options.llama_cpp)
        facts = {"layers": layers, "full_layers": full_layers(model), "text": options.text.name}
        facts["file_bytes"] = gguf.stat().st_size
        if "memory" in cases:
            measure = partial(measure_memory, gguf, text, options.memory)
            self._record("memory", model, measure, facts)
        if "speed" in cases:
            effort = Effort(options.rounds, options.repeats, options.tokens)
            peer, memory_bytes = Peer(options.peer_python, gguf), facts["file_bytes"] + SPARE_BYTES
            measure = partial(measure_speed, peer, text, memory_bytes, effort)
            self._record("speed", model, measure, facts | asdict(effort))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--dir", type=Path, required=True, help="a folder on the disk to use")
    parser.add_argument("--llama-cpp", type=Path, help="its source, for the vocabularies")
    parser.add_argument("--peer-python", help="a Python that has llama-cpp-python")
    parser.add_argument("--text", type=Path, help="real text")
    parser.add_argument("--only", action="append", choices=CONFIGS, help="may be repeated")
    parser.add_argument("--again", action="store_true", help="replace results that are saved")
    parser.add_argument("--layers", type=int, help="rounded down to whole periods of the pattern")
    parser.add_argument("--memory", type=parse_size, default=BUDGET_BYTES, help="of `memory`")
    parser.add_argument("--rounds", type=int, default=4, help="processes of each engine")
    parser.add_argument("--repeats", type=int, default=2, help="in each process")
    parser.add_argument("--tokens", type=int, default=48, help="decoded in each repeat")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()
    needs = {"memory": ("llama_cpp", "text"), "speed": ("llama_cpp", "text", "peer_python")}
    for case in options.cases:
        for name in needs.get(case, ()):
            if not getattr(options, name):
                parser.error(f"{case} needs --{name.replace('_', '-')}")
    if options.rounds < 2:
        parser.error("an interval needs at least two rounds")
    if not options.dir.is_dir():
        parser.error(f"{options.dir} is not a folder")
    return options


def main() -> None:
    try:
        report = Report(parse_options())
        report.save()
        report.plan_configs()
        report.run_files()
    except InputError as error:
        raise SystemExit(str(error)) from error
    if report.failures:
        raise SystemExit("\n".join(["These are not measured:", *report.failures]))


if __name__ == "__main__":
    main()
