"""Judges the search against a grid, plain TPE and random search; and its cost model.

It saves each stage to search.json, beside this file, skips those that are already there, and then
writes search.md. docs/benchmarks.md has the method. Leave the machine idle while it runs.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import optuna
from search_tables import render

from pinfer_tune import Setup, tune
from pinfer_tune.cost.replay import replay
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import Profile
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.paired import rounds
from pinfer_tune.measure.speed import Passage, measure
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Coordinates, Point
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.system.units import KIB, MIB
from pinfer_tune.targets.engine.build import build_target
from pinfer_tune.targets.engine.seeds import predict

HERE = Path(__file__).parent
OUT = HERE.parent / "tuned"
LOG = Reporter(enabled=True)
TIME_S, SEEDS, PEER_SEEDS = 180, range(5), range(3)
GRID_ROUNDS, TOP_ROUNDS, PAIRS, PEER_PAIRS = 2, 12, 50, 20
SAMPLE, SAMPLE_ROUNDS, REPLAYED = 40, 6, 20
PEERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OTHER_BUDGETS_MIB = (320, 640)


@dataclass(frozen=True)
class Workload:
    model: str
    setup: Setup
    tokens: int  # timed in each run here
    axes: dict[str, Sequence[Any]]  # of the grid, in the space's coordinates
    prefetching: Sequence[tuple[int, float]]  # a depth, and a quota as a share of a layer's need

    def grid(self) -> Iterator[Coordinates]:
        common = {"threads": this_device().cores, "cache_slack": 0, "cache_window_size": 24}
        for (depth, share), *values in product(self.prefetching, *self.axes.values()):
            prefetch = {"prefetch_depth": depth, "prefetch_share": share}
            yield common | prefetch | dict(zip(self.axes, values, strict=True))


WORKLOADS = {
    "granite": Workload(
        GRANITE,
        Setup(quant="q4_0", memory_bytes=512 * MIB, context=512, max_kl=0),
        24,
        {
            "cluster_index": (1, 3, 4),  # 64, 256 and 512 neurons
            "hot_share": (0, 0.45, 0.9),
            "cache_policy": ("lru", "decay"),
            "io_depth": (2, 8, 32),
            "merge_size": (1 * MIB,),
        },
        ((0, 1), (1, 1 / 8), (1, 1), (2, 1 / 8)),
    ),
    "builtin": Workload(
        "builtin",
        Setup(max_error=0),
        24,
        {
            "cluster_index": (2, 3, 4),  # 4, 8 and 16 neurons
            "hot_share": (0, 0.6, 0.9),
            "cache_policy": ("lru", "decay"),
            "io_depth": (8, 16, 32),
            "merge_size": (32 * KIB, 256 * KIB),
        },
        ((0, 1), (1, 1 / 8)),
    ),
}


def best_first(stage: dict[str, Any]) -> list[Params]:
    order = np.argsort(-np.log(stage["speeds"]).mean(axis=0))
    return [Params(**stage["configs"][index]) for index in order]


def tuned(workload: Workload, setup: Setup, seed: int) -> dict[str, Any]:
    """Leaves its folder, with the report, under tuned/."""
    out, started = Path(mkdtemp(dir=OUT)), time.monotonic()
    found = tune(workload.model, setup, out=out, time_s=TIME_S, seed=seed, progress=True)
    kept = found.model_dump(include={"params", "budget", "speedup", "search"})
    speeds = {"tokens_per_s": found.measured.tokens_per_s, "default": found.default.tokens_per_s}
    return kept | speeds | {"wall_s": time.monotonic() - started}


class Trials:
    """Each method is a stage. `done` has the results of those before it."""

    def __init__(self, workload: Workload, done: dict[str, Any]) -> None:
        self._workload, self._done = workload, done
        self._build = partial(build_target, workload.model, workload.setup, Objective(), LOG)
        self._variants = self._build().variants
        self._spaces, self._prepared = self._variants.spaces(), self._variants.prepared
        # The end of the confirming text, which no search decodes.
        self._passage = Passage.of(self._prepared.evaluation()[0][-128:], workload.tokens)

    def _speed(self, params: Params) -> float:
        return round(measure(self._prepared.spec(params), self._passage).tokens_per_s, 2)

    def _race(self, configs: Sequence[Params], count: int) -> dict[str, Any]:
        """The speeds are [round, config]. A config that is entered twice runs once."""
        distinct = list(dict.fromkeys(configs))
        results = rounds([partial(self._speed, one) for one in distinct], least=count, most=count)
        speeds = [[result[distinct.index(one)] for one in configs] for result in results]
        described = [one.model_dump(exclude_defaults=True) for one in configs]
        return {"configs": described, "speeds": speeds}

    def _configs(self, points: Iterator[Point]) -> list[Params]:
        return list(dict.fromkeys(filter(None, map(self._spaces.suggest, points))))

    def _sample(self) -> list[Params]:
        return self._configs(Point({}, random.Random(2000 + n)) for n in range(SAMPLE))

    def replayed(self) -> list[bool]:
        prepared, fitter, equal = self._prepared, self._prepared.fitter(), []
        assert prepared.profile
        trace = Profile(prepared.profile).trace(prepared.store).first(48)
        for params in self._sample()[:REPLAYED]:
            engine, size = open_engine(prepared.spec(params)), params.cluster_size
            list(engine.read(prepared.evaluation()[1][:48], "decode"))
            work = replay(trace, fitter.memory.clustering(size), fitter.ranking(size), params)
            equal.append(work.counters() == engine.counters())
            del engine
        return equal

    def _modelled_race(self, configs: list[Params], count: int) -> dict[str, Any]:
        predicted = [round(rate, 2) for rate in predict(self._variants, configs)]
        return {"predicted": predicted} | self._race(configs, count)

    def sample(self) -> dict[str, Any]:
        return self._modelled_race(self._sample(), SAMPLE_ROUNDS)

    def grid(self) -> dict[str, Any]:
        return self._modelled_race(self._configs(map(Point, self._workload.grid())), GRID_ROUNDS)

    def top(self) -> dict[str, Any]:
        return self._race(best_first(self._done["grid"])[:5], TOP_ROUNDS)

    def ours(self, seed: int) -> dict[str, Any]:
        return tuned(self._workload, self._workload.setup, seed)

    def peer(self, name: str, seed: int) -> dict[str, Any]:
        """Optuna as it comes, on our space and our trials: the best single run wins."""
        target, started = self._build(), time.monotonic()
        target.first_run(Clock(TIME_S, Turns(LOG.note)))
        configs: dict[int, Params] = {}

        def objective(trial: optuna.Trial) -> float:
            if not (params := target.suggest(trial)):
                return 0
            configs[trial.number] = params
            return target.trial(params, TIME_S, 0).measured.tokens_per_s

        study = optuna.create_study(direction="maximize", sampler=PEERS[name](seed=seed))
        study.optimize(objective, timeout=TIME_S - (time.monotonic() - started))
        best = configs[study.best_trial.number].model_dump()
        return {"params": best, "trials": len(configs), "tokens_per_s": study.best_value}

    def _against_best(self, methods: Sequence[str], seeds: range, count: int) -> dict[str, Any]:
        """The grid's best is first, and then come the configs that these stages returned."""
        stages = [f"{method} {seed}" for method in methods for seed in seeds]
        picks = [Params(**self._done[stage]["params"]) for stage in stages]
        return {"stages": stages} | self._race([best_first(self._done["top"])[0], *picks], count)

    def stages(self) -> Iterator[tuple[str, Callable[[], Any]]]:
        yield from {"sample": self.sample, "grid": self.grid, "top": self.top}.items()
        for seed in SEEDS:
            yield f"ours {seed}", partial(self.ours, seed)
        yield "ours raced", partial(self._against_best, ["ours"], SEEDS, PAIRS)
        yield "replayed", self.replayed
        for mib in OTHER_BUDGETS_MIB if self._workload.model == GRANITE else ():
            setup = replace(self._workload.setup, memory_bytes=mib * MIB)
            yield f"in {mib}", partial(tuned, self._workload, setup, 0)
        for seed, name in product(PEER_SEEDS, PEERS):
            yield f"{name} {seed}", partial(self.peer, name, seed)
        yield "peers raced", partial(self._against_best, list(PEERS), PEER_SEEDS, PEER_PAIRS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=WORKLOADS, help="one workload, keeping the other's results"
    )
    only, path = parser.parse_args().only, HERE / "search.json"
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    OUT.mkdir(exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in [only] if only else WORKLOADS:
        terms = {"date": str(date.today()), "device": asdict(this_device())}
        done = results.setdefault(name, terms)
        if done["device"]["cpu"] != this_device().cpu:
            print(f"{name} is left as it is, since its stages ran on {done['device']['cpu']}.")
            continue
        for stage, job in Trials(WORKLOADS[name], done).stages():
            if stage not in done:
                LOG.note(f"== {name}: {stage}")
                done[stage] = job()
                with atomic_file(path) as file:
                    file.write(json.dumps(results).encode() + b"\n")
    with atomic_file(HERE / "search.md") as file:
        file.write(render(results).encode())


if __name__ == "__main__":
    main()
