"""Measures the gate's error rates on a tuned config of a real model, through the `gate` command.

Appends each trial to gate_configs.json, from which it resumes, and writes gate_configs.md.
See docs/benchmarks.md for the method.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from gate import Result, check_machine, write
from gate_saved import VERDICTS, table

from pinfer_tune.measure.device import this_device

HERE = Path(__file__).parent
COMMAND = [sys.executable, "-P", "-m", "pinfer_tune"]
TITLES = {"unchanged": "Itself", "slowed": "Itself, with 10% **injected** into each token"}


def tune(options: argparse.Namespace) -> None:
    """Leaves the config in the folder `baseline`, and a copy of it for each candidate."""
    baseline = options.configs / "baseline"
    if not (baseline / "tuned.json").exists():
        arguments = ["run", options.model, "--memory", options.memory, "--out", baseline]
        subprocess.run([*COMMAND, *arguments, "--time", options.tuning_time], check=True)
    for name in TITLES:
        shutil.copytree(baseline, options.configs / name, dirs_exist_ok=True)


def trial(configs: Path, name: str, *, with_quality: bool) -> Result:
    """The quality check comes before the timed runs, and gives the same answer every time."""
    command = [*COMMAND, "gate", str(configs / "baseline"), str(configs / name), "--json"]
    command += [] if with_quality else ["--threshold", "kl=off"]
    environment = dict(os.environ)
    if name == "slowed":
        paths = filter(None, [str(HERE.absolute() / "gate_slowdown"), os.getenv("PYTHONPATH")])
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "SLOWED_CONFIG": str(configs / name)}
    started = time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if not done.stdout or "sitecustomize" in done.stderr:
        sys.exit(done.stderr)
    found = json.loads(done.stdout)
    (timing,) = (check for check in found["checks"] if check["kind"] == "timing")
    return {key: timing[key] for key in ("baseline", "change", "low", "high", "pairs")} | {
        "verdict": found["verdict"],
        "elapsed_s": found["elapsed_s"],
        "command_s": time.monotonic() - started,
        "with_quality": with_quality,
        "notes": found["notes"],
    }


def page(results: Result) -> str:
    rows, everything = [], []
    for name, title in TITLES.items():
        if runs := results["cases"][name]:
            everything += runs
            verdicts = Counter(run["verdict"] for run in runs)
            times, changes = ([run[key] for run in runs] for key in ("elapsed_s", "change"))
            change = f"{statistics.median(changes):+.1%} "
            change += f"({min(changes):+.1%} to {max(changes):+.1%})"
            spent = f"{statistics.median(times):.0f} s, {max(times):.0f} s"
            rows.append([title, len(runs), *(verdicts[v] for v in VERDICTS), change, spent])
    speed = statistics.median(run["baseline"] for run in everything)
    checked = sum(run["with_quality"] for run in everything)
    headers = ["Candidate", "Runs", *VERDICTS, "Median slowdown, and range"]
    parts = [
        "# The gate's error rates on tuned configs",
        f"`{results['model']}` tuned for {results['memory']}, at about {speed:.0f} tokens/s on "
        f"{results['cores']} cores of {results['cpu']}. With the gate's default threshold of 5% "
        "and its default of 60 s. See [the method](../docs/benchmarks.md#the-gate).",
        table([*headers, "Median and longest time"], rows),
        "The times cover opening the engines and their turns, but not the quality check before "
        f"that. It ran in {checked} of the {len(everything)} runs, and the rest had "
        "`--threshold kl=off`.",
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("configs", type=Path, help="a folder where the tuned configs are kept")
    parser.add_argument("--memory", default="512MiB")
    parser.add_argument("--tuning-time", default="20s")
    parser.add_argument("--unchanged", type=int, default=100, help="trials, in all")
    parser.add_argument("--slowed", type=int, default=20, help="trials, in all")
    parser.add_argument("--with-quality", type=int, default=1, help="trials of each kind")
    parser.add_argument("--out", type=Path, default=HERE)
    options, device = parser.parse_args(), this_device()
    stored, setup = options.out / "gate_configs.json", {"model": options.model.name}
    setup["memory"] = options.memory
    results = setup | {"cpu": device.cpu, "cores": device.cores, "cases": {n: [] for n in TITLES}}
    results = json.loads(stored.read_text()) if stored.exists() else results
    check_machine(results, stored)
    if not setup.items() <= results.items():
        sys.exit(f"{stored} is for another model or memory; remove it, or name another folder")
    tune(options)
    cases, wanted = results["cases"], {name: getattr(options, name) for name in TITLES}
    # The two kinds are interleaved, so that both see the same hours of the machine.
    while names := [name for name in TITLES if len(cases[name]) < wanted[name]]:
        name = min(names, key=lambda one: len(cases[one]) / wanted[one])
        with_quality = len(cases[name]) < options.with_quality
        cases[name].append(trial(options.configs.absolute(), name, with_quality=with_quality))
        print(name, len(cases[name]), cases[name][-1], flush=True)
        write(stored, json.dumps(results) + "\n")
        write(stored.with_suffix(".md"), page(results))


if __name__ == "__main__":
    main()
