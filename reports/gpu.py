"""Runs every check and timing that needs a GPU, and writes gpu.json and gpu.md.

It needs no network, and takes under 10 minutes with 16 cores, 48 GiB of memory and 20 GiB of disk.
A size of --vram that the card does not have is left out.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gpu_model
import gpu_products
import synthetic_gguf
from gpu_tables import MODEL, TARGET_VRAM, render
from tables import Run

from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import this_device
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.units import GIB

PARTS = ("suite", "sanitizer", "products", "model")
ROUNDS = {TARGET_VRAM: 3, 4 * GIB: 1, 24 * GIB: 1, 12 * GIB: 1, 16 * GIB: 1}
_PRODUCTS_BYTES = 2 * GIB  # far more than any GPU's caches
_SUITES = """
from pinfer_tune.testing import BackendSuite, HostSuite
class TestClusters(BackendSuite):
    backend = "{0}"
class TestHost(HostSuite):
    backend = "{0}"
"""
# Between them, these launch every kernel in every type.
_OF_EACH_KERNEL = "kind_of_layer or test_every_type and q6_k or skipping_combine and neuron"
_SANITIZED = {
    "memcheck": f"{_OF_EACH_KERNEL} or test_every_type or ragged or tiers and 3-5 or checkpoint",
    "racecheck": _OF_EACH_KERNEL,
    "synccheck": _OF_EACH_KERNEL,
}


def _pytest(folder: Path, name: str, *options: str, under: tuple[str, ...] = ()) -> Run:
    """With CI set, a backend that is unavailable fails."""
    command = [*under, sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [f"-n{max(usable_cores() // 4, 1)}", "--maxschedchunk=1"]
    command += [f"--basetemp={folder / name}", *options, "test_suites.py"]
    env = os.environ | {"CI": "1", "OPENBLAS_NUM_THREADS": "1"}
    env |= {"PINFER_TUNE_CUDA_SEPARATE_BUFFERS": "1"} if under else {}
    done = subprocess.run(command, cwd=folder, env=env, text=True, capture_output=True)
    findings = set(re.findall(r"SUMMARY: (\d+)", done.stdout))
    if done.returncode or (under and findings != {"0"}):
        raise SystemExit(f"{name} failed:\n{done.stdout[-6000:]}{done.stderr[-2000:]}")
    return {"passed": int(re.findall(r"(\d+) passed", done.stdout)[-1])}


def _sanitize(folder: Path, tool: str) -> Run:
    # The driver reports a full device as an error, which the engine expects and handles.
    options = "--error-exitcode=9", "--report-api-errors=no", "--target-processes=all"
    under = "compute-sanitizer", "--tool", tool, *options
    return _pytest(folder, tool, "-k", _SANITIZED[tool], under=under)


def _check(folder: Path, model: Path, args: argparse.Namespace) -> Run:
    """None of this is timed, so it all runs at once, and beside the writing of the model."""
    (folder / "test_suites.py").write_text(_SUITES.format(args.backend))
    with ThreadPoolExecutor(len(_SANITIZED) + 2) as pool:
        jobs = {}
        if "suite" in args.only:
            jobs["suite"] = pool.submit(_pytest, folder, "suite")
        if "sanitizer" in args.only and args.backend == "cuda":
            jobs |= {tool: pool.submit(_sanitize, folder, tool) for tool in _SANITIZED}
        if "model" in args.only:
            synthetic_gguf.write(model, MODEL, args.layers)
        return {name: job.result() for name, job in jobs.items()}


def _measure(folder: Path, args: argparse.Namespace) -> Iterator[Run]:
    """Yields all the results so far, after each part."""
    backend: Any = registry.backend(args.backend)
    processor, model = backend.processor(), folder / "model.gguf"
    results: Run = {"backend": args.backend, "processor": str(processor), "layers": args.layers}
    results |= {"device": asdict(this_device()), "checks": _check(folder, model, args)}
    yield results
    if "products" in args.only:
        size = min(_PRODUCTS_BYTES, backend.device().largest_buffer // 2)
        results["products"] = gpu_products.measure(backend.device(), size)
        yield results
    if "model" in args.only:
        points = [point for point in ROUNDS.items() if point[0] <= processor.memory_bytes]
        for point in gpu_model.measure(model, args.backend, points):
            results.setdefault("model", []).append(point)
            yield results


def _save(results: Run, folder: Path) -> None:
    for name, text in (("gpu.json", f"{json.dumps(results)}\n"), ("gpu.md", render(results))):
        with atomic_file(folder / name) as file:
            file.write(text.encode())
    print(f"Saved the results of {results['elapsed_s']:.0f} s.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("cuda", "opencl"), default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layers", type=int, default=synthetic_gguf.full_layers(MODEL))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="a folder")
    parser.add_argument("--scratch", type=Path, help="a folder on a disk, for the model")
    args = parser.parse_args()
    if reason := registry.installed(args.backend).unavailable():
        parser.error(reason)
    if (
        "sanitizer" in args.only
        and args.backend == "cuda"
        and not shutil.which("compute-sanitizer")
    ):
        parser.error("compute-sanitizer is not on PATH; leave it out with --only")
    started = time.monotonic()
    with TemporaryDirectory(dir=args.scratch) as folder:
        for results in _measure(Path(folder), args):
            _save(results | {"elapsed_s": time.monotonic() - started}, args.out)


if __name__ == "__main__":
    main()
