"""Judges the search against plain TPE, random search, and seeds from the cost model, in equal time.

Each search and each round of judging is saved to search.json as it ends, and search.md is written
again. So the same command resumes, and one with more seeds or rounds adds to what is there.
docs/benchmarks.md has the method. Leave the machine idle while it runs.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import date
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import optuna
from search_tables import METHODS, render

from pinfer_tune import Setup, tune
from pinfer_tune.cost.model import CostModel
from pinfer_tune.cost.predictor import Predictor
from pinfer_tune.cost.rates import device_rates
from pinfer_tune.deploy.options import SearchOptions
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.speed import Passage, measure
from pinfer_tune.report.writing import render_report
from pinfer_tune.results.objective import Objective
from pinfer_tune.results.out_folder import Subject
from pinfer_tune.results.tuned import AnyTuned
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Coordinates, Point
from pinfer_tune.search.driver import run_search
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.system.units import format_size, parse_size
from pinfer_tune.targets.engine.build import build_target
from pinfer_tune.targets.engine.live_space import LiveSpace
from pinfer_tune.targets.engine.target import EngineTarget

LOG = Reporter(enabled=True)
SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
MODELLED_POINTS, MODELLED_SEEDS = 100, 16
JUDGED_TOKENS = 48

Json = dict[str, Any]


def modelled_seeds(prepared: Prepared, seed: int, space: LiveSpace) -> list[Coordinates]:
    """The points that the cost model finds fastest, at this device's measured rates."""
    base, store, chance = space.base, prepared.store, random.Random(seed)
    trace, ranking = prepared.trace_for(base.selector), prepared.fitter().ranking(base.cluster_size)

    def seconds(params: Params) -> float:
        rates = device_rates(prepared.backend, store.layout, store.folder.parent, params.threads)
        predictor = Predictor(CostModel(store.packing, base.selector, rates), trace)
        return float(predictor.token_seconds(params, ranking).mean())

    points = [Point({}, chance) for _ in range(MODELLED_POINTS)]
    configs = {params: point.chosen for point in points if (params := space.suggest(point))}
    return [configs[params] for params in sorted(configs, key=seconds)[:MODELLED_SEEDS]]


def stated(tuned: AnyTuned) -> Json:
    return tuned.model_dump(mode="json", include={"params", "speedup"}) | {
        "configs": tuned.search.configs,
        "timed_tokens": tuned.search.timed_tokens,
        "unproven": tuned.search.unproven and asdict(tuned.search.unproven),
        "tokens_per_s": tuned.measured.tokens_per_s,
    }


@dataclass(frozen=True)
class Case:
    model: str
    setup: Setup
    time_s: float

    def _build(self) -> EngineTarget:
        return build_target(self.model, self.setup, Objective(), LOG)

    @cached_property
    def target(self) -> EngineTarget:
        return self._build()

    def search(self, method: str, seed: int) -> Json:
        started = time.monotonic()
        with TemporaryDirectory() as out:
            if method == "ours":
                found = stated(
                    tune(
                        self.model,
                        self.setup,
                        out=out,
                        time_s=self.time_s,
                        seed=seed,
                        progress=True,
                    )
                )
            elif method == "modelled":
                found = stated(self._with_modelled_seeds(Path(out), seed))
            else:
                found = self._plain(method, seed)
        return found | {"method": method, "seed": seed, "wall_s": time.monotonic() - started}

    def _with_modelled_seeds(self, out: Path, seed: int) -> AnyTuned:
        seeds = partial(modelled_seeds, self.target.variants.prepared, seed)
        options = SearchOptions(out, self.time_s, seed=seed)
        with patch.object(LiveSpace, "seeds", autospec=True, side_effect=seeds):
            return run_search(Subject(self.model), self._build, options, render_report, LOG)

    def _plain(self, method: str, seed: int) -> Json:
        """Optuna as it comes, on our whole space, in fresh runs. The best single run wins."""
        clock, target = Clock(self.time_s, Turns(LOG.note)), self._build()
        _, run_s = target.first_run(clock)
        speeds: dict[Params, float] = {}

        def objective(trial: optuna.Trial) -> float:
            if not (params := target.suggest(trial)):
                return 0
            speeds[params] = target.trial(params, self.time_s, 0).measured.tokens_per_s
            return speeds[params]

        study = optuna.create_study(direction="maximize", sampler=SAMPLERS[method](seed=seed))
        study.optimize(objective, timeout=clock.left_s - run_s / 2, catch=RunError)
        best = max(speeds, key=speeds.__getitem__, default=target.default)
        return {"params": best.model_dump(mode="json"), "configs": len(speeds)}

    def judge(self, searches: list[Json], index: int) -> None:
        """One more pair for each search that has only `index`. They share the default's runs."""
        prepared, default = self.target.variants.prepared, self.target.default
        waiting = [one for one in searches if len(one.setdefault("judged", [])) == index]
        configs = [*dict.fromkeys(Params(**one["params"]) for one in waiting)]
        rivals = [params for params in configs if params != default]
        random.Random(index).shuffle(rivals)
        text = prepared.evaluation()[0]
        start = -(index + 2) * JUDGED_TOKENS % len(text)  # a search confirms from the front
        passage = Passage.of(text[start:] + text[:start], JUDGED_TOKENS)

        def speed(params: Params) -> float:
            return round(measure(prepared.spec(params), passage).tokens_per_s, 3)

        pairs: dict[Params, list[float] | None] = {default: None}
        for group in (rivals[first : first + 4] for first in range(0, len(rivals), 4)):
            order = [*group[: len(group) // 2], default, *group[len(group) // 2 :]]
            speeds = {params: speed(params) for params in order[:: -1 if index % 2 else 1]}
            pairs |= {params: [speeds[params], speeds[default]] for params in group}
        for one in waiting:
            one["judged"].append(pairs[Params(**one["params"])])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--name", required=True, help="what the report calls the model")
    parser.add_argument("--memory", type=parse_size, required=True)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=300, help="of each search")
    for method, seeds in zip(METHODS, (5, 1, 1, 1), strict=True):
        parser.add_argument(f"--{method}", type=int, default=seeds, help="how many seeds")
    parser.add_argument("--rounds", type=int, default=4, help="of judging")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    setup = Setup(memory_bytes=options.memory, context=options.context)
    case, device = Case(options.model, setup, options.seconds), asdict(this_device())
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    title = (
        f"{options.name} in {format_size(options.memory)}, at a context of {options.context}, "
        f"for {options.seconds:g} s"
    )
    done = results.setdefault(title, {"date": str(date.today()), "device": device, "searches": []})
    if done["device"]["cpu"] != device["cpu"]:
        raise SystemExit(f"{options.out} has this case from {done['device']['cpu']}")

    def then_save(what: str, step: Callable[[], object]) -> None:
        LOG.note(f"== {what}")
        step()
        texts = {".json": json.dumps(results) + "\n", ".md": render(results)}
        for suffix, text in texts.items():
            with atomic_file(options.out.with_suffix(suffix)) as file:
                file.write(text.encode())

    def add(method: str, seed: int) -> None:
        done["searches"].append(case.search(method, seed))

    each = ([(method, seed) for seed in range(getattr(options, method))] for method in METHODS)
    had = {(one["method"], one["seed"]) for one in done["searches"]}
    for wanted in (one for same_seed in zip_longest(*each) for one in same_seed):
        if wanted and wanted not in had:
            then_save(f"{wanted[0]}, seed {wanted[1]}", partial(add, *wanted))
    for index in range(options.rounds):
        then_save(f"judging, round {index + 1}", partial(case.judge, done["searches"], index))


if __name__ == "__main__":
    main()
