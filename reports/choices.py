"""Checks the answers that pinfer-tune gives against measurements, and writes choices.md.

docs/benchmarks.md has the commands and the method. Leave the machine idle while it runs.
"""

import argparse
import json
import os
import re
import subprocess
import time
from dataclasses import asdict
from datetime import date
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from choices_tables import render
from saved import add_result
from tables import Run
from watching import COMMAND

from pinfer_tune import Setup
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.precision_loss import PASSAGE_TOKENS, scored_text
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.paired import rounds
from pinfer_tune.measure.requests import time_requests
from pinfer_tune.measure.speed import Passage, measure
from pinfer_tune.measure.workload import PRESETS, Workload
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import parse_size

PLANNED_ANSWER_TOKENS, PRECISION_TOKENS = 64, 96
RACED_PROMPT_TOKENS, RACED_ANSWER_TOKENS = 512, 128
Options = argparse.Namespace


def ask(*words: object, env: dict[str, str] | None = None) -> Run:
    command = [*COMMAND, *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command, env=env))


def searched(tuned: Run) -> Run:
    return {key: tuned[key] for key in ("params", "default", "speedup", "search")}


def requests_file(folder: str, prompt_tokens: int, answer_tokens: int) -> Path:
    line = {"prompt_tokens": prompt_tokens, "output_tokens": answer_tokens}
    (path := Path(folder, "requests.jsonl")).write_text(json.dumps(line))
    return path


def in_turns(sides: dict[str, partial[Run]], count: int) -> dict[str, list[Run]]:
    results = list(rounds(list(sides.values()), least=count, most=count))
    return dict(zip(sides, map(list, zip(*results, strict=True)), strict=True))


def whole_requests(target: object, setup: Setup, workload: Workload) -> Run:
    """What `bench --workload` times, without its check of quality."""
    deployed = deployment(str(target), setup, Reporter(), measured=True)
    timed = time_requests(deployed.spec, deployed.whole_requests(workload))
    return timed.measured.model_dump(exclude={"time_split"}) | asdict(timed.details)


def workload(options: Options) -> Run:
    (model,), rag = options.models, PRESETS["rag"]
    setup = Setup(memory_bytes=options.memory, context=rag.longest_tokens, text=options.text)
    common = ["--memory", options.memory, "--context", setup.context, "--max-kl", options.max_kl]
    searches = {"the workload": ["--workload", "rag"], "decoding": []}
    with TemporaryDirectory() as root:
        tuned = {
            name: ask("run", model, *common, *own, "--time", time_s, "--out", Path(root, name))
            for (name, own), time_s in zip(searches.items(), options.times, strict=True)
        }
        changed = [name for name, one in tuned.items() if one["params"] != one["default"]["params"]]
        targets = {"default": model} | {name: Path(root, name) for name in changed}
        sides = {name: partial(whole_requests, one, setup, rag) for name, one in targets.items()}
        runs = in_turns(sides, options.rounds)
    found = {name: searched(one) for name, one in tuned.items()}
    return {"max_kl": options.max_kl, "tuned": found, "runs": runs}


def plan(options: Options) -> Run:
    """Each round makes a new plan, from an empty cache, and then measures what it planned."""
    (model,), context = options.models, options.context
    answer = PLANNED_ANSWER_TOKENS
    lengths = Workload("file", context - answer, 0, answer, context)
    setup, found = Setup(memory_bytes=options.memory, context=context, text=options.text), []
    for _ in range(options.rounds):
        with TemporaryDirectory(dir=model.parent) as root:
            requests = requests_file(root, lengths.prompt_tokens, answer)
            words = ["--memory", options.memory, "--context", context, "--workload", requests]
            started = time.perf_counter()
            made = ask("plan", model, *words, env=os.environ | {"XDG_CACHE_HOME": root})
            elapsed_s = time.perf_counter() - started
        (planned,) = (option for option in made["options"] if not option["is_converted"])
        measured = whole_requests(model, setup, lengths)
        found.append({"planned": planned, "measured": measured, "elapsed_s": elapsed_s})
    return {"context": context, "rounds": found}


def their_kl(program: Path, best: Path, others: list[Path]) -> dict[str, float]:
    with TemporaryDirectory() as root:
        (text := Path(root, "text.txt")).write_text(scored_text())
        common = [program, "-f", text, "-c", str(PASSAGE_TOKENS), "--no-escape"]
        common += ["--kl-divergence-base", Path(root, "logits")]

        def printed(*words: object) -> str:
            command = [*common, *map(str, words)]
            return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

        printed("-m", best)
        pages = {one.name: printed("-m", one, "--kl-divergence") for one in others}
    return {
        name: float(re.findall(r"Mean\s+KLD:\s+(\S+)", page)[0]) for name, page in pages.items()
    }


def precision(options: Options) -> Run:
    """The models have the most precise first."""
    setup = Setup(memory_bytes=options.memory, context=512, text=options.text)
    words = ["--memory", options.memory, "--context", 512, "--trials", 1, "--time", "3m"]
    with TemporaryDirectory() as out:
        chosen = {
            str(budget): ask(
                "run", *options.models, *words, "--max-source-kl", budget, "--out", out
            )
            for budget in options.max_source_kl
        }

    def decode(model: Path) -> Run:
        deployed = deployment(str(model), setup, Reporter(), measured=True)
        passage = Passage.of(deployed.prepared.evaluation()[0], PRECISION_TOKENS)
        return {"tokens_per_s": measure(deployed.spec, passage).tokens_per_s}

    runs = in_turns({one.name: partial(decode, one) for one in options.models}, options.rounds)
    best, *others = options.models
    candidates = {
        budget: [one | {"model": Path(one["model"]).name} for one in tuned["precisions"]]
        for budget, tuned in chosen.items()
    }
    theirs = their_kl(options.llama_bin / "llama-perplexity", best, others)
    return {"candidates": candidates, "runs": runs, "their_kl": theirs}


def against(options: Options) -> Run:
    """llama.cpp is tuned for the requests first, and our engine is not."""
    (model,), (tuning, turns) = options.models, options.times
    with TemporaryDirectory() as root:
        requests = requests_file(root, RACED_PROMPT_TOKENS, RACED_ANSWER_TOKENS)
        common = [model, "--workload", requests, "--context", options.context]
        common += ["--runtime-path", options.llama_bin, "--text", options.text]
        out = Path(root, "tuned")
        tuned = ask("run", *common, "--runtime", "llama.cpp", "--time", tuning, "--out", out)
        words = ["--against", out, "--against-time", turns, "--memory", options.memory]
        found = ask("bench", *common, *words)
    del found["against"]["command"]
    kept = ("against", "tokens_per_s", "time_to_first_token_s", "peak_rss_bytes")
    return {key: found[key] for key in kept} | {"tuned": searched(tuned)}


CASES = {"workload": workload, "plan": plan, "precision": precision, "against": against}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("name", help="what the tables call the model; say if it is synthetic")
    parser.add_argument("models", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("--text", type=Path, required=True, help="real text")
    parser.add_argument("--memory", type=parse_size, required=True)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--times", nargs="+", default=[], help="of each search, then of any turns")
    parser.add_argument("--max-kl", type=float, default=0)
    parser.add_argument("--max-source-kl", type=float, nargs="+", default=[])
    parser.add_argument("--llama-bin", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()
    facts = {"date": date.today().isoformat(), "device": asdict(this_device())}
    found = facts | {"name": options.name, "memory_bytes": options.memory}
    found |= CASES[options.case](options)
    terms = [options.models[0].stem, options.memory, options.context, options.max_kl]
    add_result(options.out / "choices.json", options.case, str(terms), found, render)


if __name__ == "__main__":
    main()
