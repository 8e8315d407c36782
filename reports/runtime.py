"""Tunes llama.cpp with llama-optimus and then with us, for the same time, and writes runtime.md."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pinfer_tune.plugins.llama_cpp.client import time_server
from tabulate import tabulate

from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.paired import geometric_mean, paired_ratio, rounds
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.launch import Launch
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.targets.external.driver import Plan
from pinfer_tune.targets.external.watching import Bounds

CONTEXT, PROMPT, TOKENS, ROUNDS = 2048, 128, 192, 40


def their_search(args: argparse.Namespace) -> tuple[list[str], float]:
    """The flags that it prints for llama-server, and the time until then."""
    command = [args.optimus, "--llama-bin", args.llama_bin, "--model", args.model]
    started, env = time.monotonic(), os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as search:
        for line in search.stdout or ():
            print(line, end="", file=sys.stderr)
            if "$LLAMA_BIN/llama-server" in line:
                flags, search_s = shlex.split(line)[3:], time.monotonic() - started
    if search.returncode:
        raise SystemExit("llama-optimus failed")
    # It prints --flash-attn bare, but today's server wants a value.
    return flags + ["on"] * (flags[-1] == "--flash-attn"), search_s


def our_search(args: argparse.Namespace, time_s: float) -> dict[str, Any]:
    with TemporaryDirectory() as out:
        command = [
            sys.executable, "-P", "-m", "pinfer_tune", "run", args.model, "--runtime", "llama.cpp",
            "--runtime-path", args.llama_bin, "--context", str(CONTEXT), "--time", f"{time_s:.0f}s",
            "--out", out, "--json",
        ]  # fmt: skip
        return dict(json.loads(subprocess.check_output(command)))


def side_by_side(commands: list[list[str]], text: str) -> list[tuple[float, ...]]:
    plan = Plan(Workload("speed", PROMPT, 0, TOKENS, CONTEXT), text)

    def speed(command: list[str]) -> float:
        timing, _, _ = time_server(Launch(tuple(command)), Bounds(600), plan, PROMPT)
        return timing.tokens_per_s

    results = rounds([partial(speed, command) for command in commands], least=ROUNDS, most=ROUNDS)
    return list(zip(*results, strict=True))


def over(ours: tuple[float, ...], other: tuple[float, ...]) -> str:
    found = paired_ratio(ours, other)
    return f"{found.ratio:.3f}x ({found.low:.3f} to {found.high:.3f})"


def cell(flags: list[str]) -> str:
    return "`" + shlex.join(flags).replace("|", r"\|") + "`" if flags else "None"


def main(args: argparse.Namespace) -> None:
    their_flags, their_s = their_search(args)
    tuned = our_search(args, their_s)
    ours = tuned["runtime"]["launch"]["command"]
    plain = [ours[0], "--model", args.model, "--ctx-size", str(CONTEXT)]
    assert ours[: len(plain)] == plain
    commands = [plain, [*plain, *their_flags], ours]
    speeds = side_by_side(commands, args.text.read_text()[:20_000])

    names = ("llama.cpp's defaults", "llama-optimus", "pinfer-tune")
    times = ("", f"{their_s:.0f} s", f"{tuned['search']['elapsed_s']:.0f} s")
    rows = [
        [
            name, search, cell(command[len(plain) :]),
            f"{geometric_mean(own):.1f}", "" if command is ours else over(speeds[-1], own),
        ]
        for name, search, command, own in zip(names, times, commands, speeds, strict=True)
    ]  # fmt: skip
    headers = ["Flags from", "Search", "Flags", "Tokens/s", "Ours over it (95% interval)"]
    device = this_device()
    text = (
        f"# Tuning llama.cpp\n\nWritten by `reports/runtime.py` on {device.cores} cores of "
        f"{device.cpu}, for `{Path(args.model).name}`, from {ROUNDS} interleaved rounds. "
        "[The method](../docs/benchmarks.md#tuning-llamacpp).\n\n"
        f"{tabulate(rows, headers, 'github', disable_numparse=True)}\n"
    )
    with atomic_file(Path(__file__).with_suffix(".md")) as file:
        file.write(text.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, type=os.path.abspath, help="a GGUF file")
    parser.add_argument("--llama-bin", required=True, help="holds llama-server and llama-bench")
    parser.add_argument("--optimus", required=True, help="the program llama-optimus")
    parser.add_argument("--text", required=True, type=Path, help="for the last comparison")
    main(parser.parse_args())
