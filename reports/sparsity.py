"""Measures the lossy knobs and GGUF input, and writes sparsity.json and sparsity.md.

docs/benchmarks.md has the command and the method. Leave the machine idle while it runs.
"""

import argparse
import inspect
import json
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from compare import CONTEXT, HERE, LOG, Peer, Run, race
from sparsity_tables import render
from synthetic_replay import write_synthetic

from pinfer_tune import Setup, capture, load, tune
from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.deploy.lossy import LossyOptions
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.texts import builtin_texts, read_texts
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.sequence import Step
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.hooks.selector import predictor_bytes
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.quality import measure_quality
from pinfer_tune.measure.speed import Passage, measure
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.units import GIB, MIB

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
T5 = "google-t5/t5-small"
CODE = inspect.getsource(argparse.ArgumentParser)
PROMPTS = {"The capital of France is": False, "def fibonacci(n):": False, "Why is ice wet?": True}
MAX_KL = 0.02


def speed(spec: EngineSpec, passage: Passage) -> Run:
    return measure(spec, passage).model_dump()


def quality(prepared: Prepared, spec: EngineSpec, tokens: list[int]) -> Run:
    return asdict(measure_quality(spec, prepared.reference(spec.params), tokens, len(tokens)))


def on_both_texts(prepared: Prepared, spec: EngineSpec) -> Run:
    code = prepared.store.load_tokenizer().encode(CODE)[:CONTEXT]
    texts = {"prose": prepared.evaluation()[0], "code": code}
    return {name: quality(prepared, spec, tokens) for name, tokens in texts.items()}


def predicted(deployed: Deployment) -> Run:
    """From the engine's own masks on the held-out inputs, not from the calibration."""
    prepared, tokens = deployed.prepared, deployed.prepared.evaluation()[0]

    def firing(spec: EngineSpec) -> tuple[list[int], list[float]]:
        engine, layers = (
            open_engine(spec, keep_activations=True),
            len(prepared.store.architecture.layers),
        )
        fired, kept = [0] * layers, [0.0] * layers

        def count(layer: int, step: Step) -> None:
            task, rows = engine.ffn.layers[layer].task, len(step.tokens)
            assert task.activations is not None
            fired[layer] += int(np.count_nonzero(task.activations[:rows]))
            kept[layer] += (
                rows * (1 if task.mask is None else task.mask[:rows].mean()) / len(tokens)
            )
            task.activations[:] = 0

        engine.ffn.after_layer = count
        list(engine.read(tokens))
        return fired, kept

    params, layout = deployed.spec.params, prepared.store.layout
    (found, kept), (fired, _) = firing(deployed.spec), firing(prepared.reference(params))
    selector = lossy_selector(params.selector)
    predictor = predictor_bytes(selector, layout) / layout.layer_bytes if selector else 0
    return {
        "selector": params.selector,
        "activity": sum(fired) / (len(fired) * len(tokens) * layout.neurons),
        "least_recall": float(min(np.divide(found, fired))),
        "touched": float(np.mean(kept)) + predictor,
        "error": quality(prepared, deployed.spec, tokens)["error"],
    }


@dataclass(frozen=True)
class Cases:
    options: argparse.Namespace

    def _tuned(self, model: str | Path, setup: Setup, name: str, time_s: float) -> Deployment:
        tune(model, setup, out=(out := self.options.dir / name), time_s=time_s, progress=True)
        return deployment(str(out), Setup(), LOG)

    def _race(self, text: list[int], **cases: tuple[EngineSpec, int]) -> dict[str, list[Run]]:
        runs = {n: partial(speed, spec, Passage.of(text, k)) for n, (spec, k) in cases.items()}
        return race(self.options.rounds, **runs)

    def _setup(self, memory_bytes: int, max_kl: float) -> Setup:
        common = Setup(quant="q4_0", context=CONTEXT, text=self.options.text)
        return replace(common, memory_bytes=memory_bytes, max_kl=max_kl)

    def gguf(self) -> Run:
        setup, f16 = Setup(context=CONTEXT, text=self.options.text), str(self.options.granite_f16)
        texts = [self.options.text.read_text("utf-8"), CODE, *vars(builtin_texts()).values()]
        ours = deployment(f16, setup, LOG).prepared.store.load_tokenizer()
        expected = transformers.AutoTokenizer.from_pretrained(GRANITE)(texts)["input_ids"]
        greedy = [
            [
                t.id
                for p, chat in PROMPTS.items()
                for t in model.generate(p, max_tokens=64, chat=chat)
            ]
            for model in (load(name, replace(setup, quant="f16")) for name in (f16, GRANITE))
        ]
        deployed = deployment(str(self.options.granite_q4_k_m), setup, LOG, measured=True)
        passage = Passage.of(deployed.prepared.evaluation()[0], 96)
        peer = partial(Peer(self.options.peer_python, self.options.granite_q4_k_m).run, passage)
        variant = {"rule": None, "repack": True}
        return {
            "ids": [[*map(ours.encode, texts)] == expected, sum(map(len, expected))],
            "greedy": [greedy[0] == greedy[1], len(greedy[1])],
            "runs": race(
                self.options.rounds,
                ours=partial(speed, deployed.spec, passage),
                peer=partial(peer, variant | {"flash_attention": False}),
                peer_flash=partial(peer, variant | {"flash_attention": True}),
            ),
        }

    def routing(self) -> Run:
        lossy, lossless = (
            self._tuned(GRANITE, self._setup(512 * MIB, max_kl), f"granite-{max_kl}", 180)
            for max_kl in (MAX_KL, 0)
        )
        prepared, params = lossy.prepared, lossy.spec.params
        without = prepared.spec(params.model_copy(update={"routing_slack": ()}))
        specs = {"lossy": lossy.spec, "lossless": lossless.spec, "same_knobs": without}
        return {
            "params": {name: spec.params.model_dump() for name, spec in specs.items()},
            "quality": on_both_texts(prepared, lossy.spec),
            "runs": self._race(prepared.evaluation()[0], **{n: (s, 192) for n, s in specs.items()}),
        }

    def silu(self) -> Run:
        setup = self._setup(2 * GIB, MAX_KL)
        tuned = self._tuned(SMOLLM, setup, "smollm", 60).tuned
        dense = deployment(SMOLLM, setup, LOG, measured=True)
        offers = LossyOptions(dense.prepared, setup, read_texts(setup.text), LOG)
        offers.collect(dense.spec.params, decoding=True)
        option = offers.options[0]
        verified = option.verified(option.prepared.fitter().default(option.setting.knobs))
        assert tuned
        assert verified
        sparse = option.prepared.spec(verified)
        specs = {"sparse": sparse, "dense": dense.spec}
        specs["neurons"] = option.prepared.reference(sparse.params)
        return {
            "chosen": tuned.params.selector,
            "notes": tuned.notes,
            "params": sparse.params.model_dump(),
            "quality": on_both_texts(option.prepared, sparse),
            "runs": self._race(
                dense.prepared.evaluation()[0], **{n: (s, 48) for n, s in specs.items()}
            ),
        }

    def _captured(self) -> Path:
        if not (folder := self.options.dir / "t5").exists():
            tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
            lines = [p for p in self.options.text.read_text("utf-8").splitlines() if len(p) > 200]
            batches = (tokenizer(p, truncation=True, return_tensors="pt") for p in lines[::3])
            capture(transformers.AutoModel.from_pretrained(T5), batches, folder)
        return Path(folder)

    def t5(self) -> Run:
        return predicted(self._tuned(self._captured(), Setup(quant="f16"), "t5-tuned", 30))

    def synthetic(self) -> Run:
        if not (folder := self.options.dir / "synthetic").exists():
            write_synthetic(self._captured(), folder)
        setup, tiles = Setup(quant="f16"), {"record": "tile", "selector": "dense"}
        whole = deployment(str(folder), replace(setup, knobs=tiles), LOG, measured=True)
        plan, text = whole.prepared.fitter().plan(whole.spec.params), whole.prepared.evaluation()[0]
        half = replace(setup, memory_bytes=plan.total_bytes - plan.hot_bytes // 2)
        results: dict[str, Any] = {}
        for name, budget, time_s in (("in memory", setup, 60), ("half on storage", half, 120)):
            sparse = self._tuned(folder, budget, f"sparse {name}", time_s)
            lossless = replace(budget, max_error=0)
            dense = self._tuned(folder, replace(lossless, knobs=tiles), f"dense {name}", time_s)
            exact = self._tuned(folder, lossless, f"exact {name}", time_s)
            runs = self._race(
                text, sparse=(sparse.spec, 96), dense=(dense.spec, 15), exact=(exact.spec, 30)
            )
            results[name] = predicted(sparse) | {"runs": runs}
        return results


def main() -> None:
    names = ["gguf", "routing", "silu", "t5", "synthetic"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--granite-f16", required=True, type=Path, help="granite's GGUF at f16")
    parser.add_argument("--granite-q4-k-m", required=True, type=Path, help="and at Q4_K_M")
    parser.add_argument("--text", required=True, type=Path, help="prose")
    parser.add_argument("--dir", required=True, type=Path, help="for replays and tuned configs")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="keeps the others")
    options, path = parser.parse_args(), HERE / "sparsity.json"

    results = json.loads(path.read_text()) if path.exists() else {}
    results |= {"date": date.today().isoformat(), "device": asdict(this_device())}
    for name in options.only:
        results[name] = getattr(Cases(options), name)()
        with atomic_file(path) as file:
            file.write(json.dumps(results).encode() + b"\n")
    if results.keys() >= {*names}:
        with atomic_file(HERE / "sparsity.md") as file:
            file.write(render(results).encode())


if __name__ == "__main__":
    main()
