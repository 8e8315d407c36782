"""Measures long prompts and long contexts, and writes long_prompts.json and long_prompts.md.

Each result is saved as it comes, under the model's name. docs/benchmarks.md has the commands and
the method. Leave the machine idle while it runs.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from cache_room import cache_room
from compare import LOG, Run, race
from long_prompts_tables import render
from own_run import time_ours
from saved import add_result
from watching import watch

from pinfer_tune import Setup, tune
from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.measure.bandwidth import MemoryProbe
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.quality import measure_quality
from pinfer_tune.system import native, worker
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.files import read_text
from pinfer_tune.system.units import GIB, parse_size

HERE = Path(__file__).parent
SHORT_CONTEXT, ROOM_TO_DECODE, REHEARSED_TOKENS, COMPARED_LOGITS = 512, 256, 128, 1024
LAYOUTS = ("in_place", "packed")
_TEXT_BYTES, _SPARE_BYTES = 60_000, 3 * GIB
# Each changes the best settings so far, and is kept if it is clearly faster.
_CLEARLY = 1.05
_IK_CHANGES = ({"merge_qkv": 1, "merge_up_gate_exps": 1}, {"n_batch": 1024, "n_ubatch": 1024})
_STREAMING_CHANGES = (
    {"flash_attn_type": 0},
    {"moe_stream_prefetch": 2},
    {"moe_stream_io_threads": 8},
)
_MODEL_OPTIONS = ("repack_", "merge_", "use_", "moe_", "n_gpu_")


def _json_of(command: list[object], given: str = "") -> Run:
    done = subprocess.run([*map(str, command)], input=given, capture_output=True, text=True)
    if done.returncode:
        raise RunError(f"{command[:3]} failed:\n{done.stderr[-2000:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


class Subject:
    """One GGUF, and the tokens of the text."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.whole_bytes = options.gguf.stat().st_size + _SPARE_BYTES
        self.store = self.deployed(self.whole_bytes, SHORT_CONTEXT).prepared.store
        text = read_text(options.text, first_bytes=_TEXT_BYTES)
        self.tokens = self.store.load_tokenizer().encode(text)

    def deployed(self, memory_bytes: int, context: int, **knobs: str) -> Deployment:
        max_kl = self.options.max_kl if "kv_type" in knobs else None
        setup = Setup(memory_bytes=memory_bytes, context=context, knobs=knobs, max_kl=max_kl)
        return deployment(str(self.options.gguf), setup, LOG)

    def tuned(self, setup: Setup, layout: str, folder: str) -> Deployment:
        """The default config, if there is no time for tuning."""
        model, time_s = str(self.options.gguf), self.options.tuning_s
        setup = replace(setup, context=SHORT_CONTEXT, knobs={"layout": layout})
        if not time_s:
            return deployment(model, setup, LOG)
        tune(model, setup, out=f"{folder}/{layout}", time_s=time_s, progress=True)
        return deployment(f"{folder}/{layout}", Setup(), LOG)

    def job(
        self, start: int = 0, *, prompt: int = 0, warm_up: int = 0, rehearse: bool = False
    ) -> Run:
        ends = np.cumsum([start, prompt, warm_up, self.options.tokens])
        if ends[-1] > len(self.tokens):
            raise InputError(f"the text has only {len(self.tokens)} tokens")
        parts = (self.tokens[first:end] for first, end in pairwise(ends))
        job: Run = dict(zip(("prompt", "warm_up", "tokens"), parts, strict=True))
        return job | {"rehearsal": self.tokens[: REHEARSED_TOKENS * rehearse], "logits": 0}

    def passages(self, warm_up: int) -> Iterator[Run]:
        """A new one for each round."""
        return (
            self.job(start, warm_up=warm_up) for start in count(0, warm_up + self.options.tokens)
        )

    def fork(self, folder: Path, dialect: str, settings: Run, job: Run) -> Run:
        assert self.store.architecture.transformer
        model = {k: v for k, v in settings.items() if k.startswith(_MODEL_OPTIONS)}
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), this_device().cores)
        job = job | {"fork": str(folder), "dialect": dialect, "gguf": str(self.options.gguf)}
        job["vocab"] = self.store.architecture.transformer.vocab
        job["model"] = model | {"use_mmap": 0, "n_gpu_layers": 0}
        job["settings"] = {k: v for k, v in settings.items() if k not in model} | threads
        return _json_of([sys.executable, HERE / "fork_peer.py"], json.dumps(job))


def ours(deployed: Deployment, job: Run) -> Run:
    return worker.call(partial(time_ours, deployed.spec, job))


def _on_next(run: Callable[[Run], Run], jobs: Iterator[Run]) -> Run:
    return run(next(jobs))


def _best_settings(
    run: Callable[[Run], Run], start: Run, changes: tuple[Run, ...], keys: tuple[str, ...]
) -> tuple[Run, list[Run]]:
    """A change must raise all of these speeds. Also returns every trial."""
    trials = [best := run(start) | {"settings": start}]
    for change in changes:
        settings = best["settings"] | change
        trials.append(trial := run(settings) | {"settings": settings})
        if all(trial[key] > best[key] for key in keys) and any(
            trial[key] > _CLEARLY * best[key] for key in keys
        ):
            best = trial
    return best["settings"], trials


def _revision(fork: Path) -> str:
    command = ["git", "-C", str(fork), "rev-parse", "--short=7", "HEAD"]
    return subprocess.check_output(command, text=True).strip()


def _decode_limit(deployed: Deployment, position: int) -> Run:
    """What memory allows, if a token only read its weights and its KV cache."""
    packing, selector = deployed.prepared.store.packing, deployed.spec.params.selector
    states = sum(mixer.state_bytes_read(position) for mixer in packing.model.mixers)
    token_bytes = packing.active_record_bytes + packing.resident_bytes(selector) + states
    probe = MemoryProbe(native.allocate(np.uint8, GIB), this_device().cores)
    return {"tokens_per_s": float(np.median([probe.bytes_per_s() for _ in range(5)])) / token_bytes}


def in_memory(subject: Subject) -> Run:
    """Against ik_llama.cpp. Its settings are tried on a prompt of up to 1,024 tokens."""
    options = subject.options
    fork, prompt = partial(subject.fork, options.ik, "older"), options.prompt_tokens
    start = {"n_ctx": prompt + ROOM_TO_DECODE, "n_batch": 512, "n_ubatch": 512}
    start |= {"repack_tensors": 1, "flash_attn": 1}
    trial = partial(fork, job=subject.job(prompt=min(prompt, 1024), rehearse=True))
    changes = tuple(one for one in _IK_CHANGES if one.get("n_batch", 0) <= prompt)
    best, trials = _best_settings(trial, start, changes, ("tokens_per_s", "prefill_tokens_per_s"))

    deployed = subject.deployed(subject.whole_bytes, prompt + ROOM_TO_DECODE)
    job = subject.job(prompt=prompt, rehearse=True) | {"logits": COMPARED_LOGITS}
    sides = {
        "ours": partial(ours, deployed, job),
        "peer_flash": partial(fork, best, job),
        "peer": partial(fork, best | {"flash_attn": 0}, job),
    }
    runs = race(options.rounds, **sides, limit=partial(_decode_limit, deployed, prompt))
    # This shows that both engines did the same work.
    correlation = np.corrcoef([runs[side][0]["logits"] for side in sides])[0].min()
    for run in (run for side in sides for run in runs[side]):
        del run["logits"]
    found = {"runs": runs, "settings": best, "trials": trials, "peer": _revision(options.ik)}
    return found | {"logit_correlation": float(correlation), "context": prompt + ROOM_TO_DECODE}


def _released(subject: Subject, prompt: list[int]) -> Run:
    """Its `generate` gives one token, whose time is the prompt's."""
    options, tokenizer = subject.options, subject.store.load_tokenizer()
    text = "".join(map(tokenizer.streamer([]), prompt))
    setup = ["--memory", options.memory, "--context", options.context, "--max-kl", 0]
    command = [
        options.released,
        "generate",
        options.gguf,
        text,
        "--max-tokens",
        1,
        *setup,
        "--json",
    ]
    first_tokens_per_s = json.loads(subprocess.check_output([*map(str, command)]))["tokens_per_s"]
    return {"prefill_tokens_per_s": len(tokenizer.encode(text)) * first_tokens_per_s}


def streamed_prompt(subject: Subject) -> Run:
    """From an empty cache, against the same engine in memory and against the first release."""
    options, job = subject.options, subject.job(prompt=subject.options.prompt_tokens)
    sides = {
        name: partial(ours, subject.deployed(size, options.context), job)
        for name, size in (("ours", options.memory), ("compute", subject.whole_bytes))
    }
    runs = race(options.rounds, **sides, released=partial(_released, subject, job["prompt"]))
    return {"runs": runs, "expert_bytes": subject.store.packing.record_bytes}


def _with_full_context(subject: Subject, context: int, kv_type: str) -> Run:
    options = subject.options
    lossy = ["--set", f"kv_type={kv_type}", "--max-kl", options.max_kl] * (kv_type != "f16")
    setup = ["--memory", options.memory, "--context", context, *lossy]
    run = watch("bench", options.gguf, *setup, "--tokens", 48, "--prompt-tokens", context - 64)
    speeds = {key: run.output[key] for key in ("tokens_per_s", "prefill_tokens_per_s", "kl")}
    return speeds | {"largest_bytes": run.largest_bytes}


def context(subject: Subject) -> Run:
    """The first tokens of a text, in each context that is asked for and in a short one."""
    options, sides, found = subject.options, {}, {}
    for size, kv_type in [(SHORT_CONTEXT, "f16"), *options.contexts]:
        name, knobs = f"{size} {kv_type}", {} if kv_type == "f16" else {"kv_type": kv_type}
        try:
            deployed = subject.deployed(options.memory, size, **knobs)
        except InputError as refusal:
            found[name] = {"refused": str(refusal)}
            continue
        sides[name] = partial(_on_next, partial(ours, deployed), subject.passages(0))
        found[name] = _with_full_context(subject, size, kv_type)
    return {"runs": race(options.rounds, **sides), "full": found}


def quality_budget(subject: Subject) -> Run:
    """Tuned on the built-in text, and measured on the other, which no search saw."""
    options, warm_up = subject.options, subject.options.tokens // 3
    setup = Setup(memory_bytes=options.memory, max_kl=options.max_kl)
    sides, losses = {"compute": subject.deployed(subject.whole_bytes, SHORT_CONTEXT)}, {}
    with TemporaryDirectory() as folder:
        for layout in LAYOUTS:
            sides[layout] = tuned = subject.tuned(setup, layout, folder)
            reference = tuned.prepared.reference(tuned.spec.params)
            losses[layout] = measure_quality(
                tuned.spec, reference, subject.tokens, SHORT_CONTEXT
            ).kl
        runs = {
            name: partial(_on_next, partial(ours, side), subject.passages(warm_up))
            for name, side in sides.items()
        }
        settings = {"n_ctx": SHORT_CONTEXT, "n_batch": 64, "n_ubatch": 64, "flash_attn_type": 1}
        peer = partial(subject.fork, options.streaming_fork, "newer", settings)
        found = race(
            options.rounds, **runs, peer=partial(_on_next, peer, subject.passages(warm_up))
        )
    params = {name: side.spec.params.model_dump() for name, side in sides.items()}
    return {"runs": found, "kl": losses, "max_kl": options.max_kl, "params": params}


def streamed_decode(subject: Subject) -> Run:
    """Our whole process gets the memory that the fork holds, not counting the Python around it."""
    options, warm_up = subject.options, subject.options.tokens // 3
    fork = partial(subject.fork, options.streaming_fork, "newer")
    start = {"moe_stream": 1, "moe_stream_slots": options.slots, "moe_stream_direct": 1}
    start |= {"n_ctx": SHORT_CONTEXT, "n_batch": 64, "n_ubatch": 64, "flash_attn_type": 1}
    trial = partial(fork, job=subject.job(warm_up=warm_up))
    best, trials = _best_settings(trial, start, _STREAMING_CHANGES, ("tokens_per_s",))
    size = next(one["resident_bytes"] for one in trials if one["settings"] == best)

    sides = {"peer": partial(fork, start)}
    if best != start:  # one trial may mislead, so both run, and the faster counts
        sides["peer_changed"] = partial(fork, best)
    with TemporaryDirectory() as folder:
        setup = Setup(memory_bytes=size, max_kl=0)
        sides |= {one: partial(ours, subject.tuned(setup, one, folder)) for one in LAYOUTS}
        runs = {
            one: partial(_on_next, run, subject.passages(warm_up)) for one, run in sides.items()
        }
        found = {"runs": race(options.rounds, **runs), "settings": best, "trials": trials}
    return found | {"memory_bytes": size, "peer": _revision(options.streaming_fork)}


def cache(subject: Subject) -> Run:
    whole = subject.deployed(subject.whole_bytes, subject.options.prompt_tokens)
    return cache_room(whole, subject.tokens[: subject.options.prompt_tokens])


# Each case, with the options that it cannot do without.
CASES: dict[str, tuple[Callable[[Subject], Run], tuple[str, ...]]] = {
    "in-memory": (in_memory, ("ik",)),
    "streamed-prompt": (streamed_prompt, ("memory", "released")),
    "context": (context, ("memory", "contexts")),
    "quality-budget": (quality_budget, ("memory", "streaming_fork")),
    "streamed-decode": (streamed_decode, ("streaming_fork",)),
    "cache": (cache, ()),
}


def _context(text: str) -> tuple[int, str]:
    size, _, kv_type = text.partition(":")
    return int(size), kv_type or "f16"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="what the tables call the model; say if it is synthetic")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--text", type=Path, required=True, help="real text")
    parser.add_argument("--ik", type=Path, help="a built checkout of ik_llama.cpp")
    parser.add_argument("--streaming-fork", type=Path, help="the same, of one that streams experts")
    parser.add_argument("--slots", type=int, default=24, help="that fork's, for each layer")
    parser.add_argument("--released", type=Path, help="the first release's pinfer-tune command")
    parser.add_argument("--memory", type=parse_size)
    parser.add_argument("--context", type=int, default=4096, help="of streamed-prompt")
    parser.add_argument("--contexts", type=_context, nargs="+", metavar="N[:KV_TYPE]")
    parser.add_argument("--max-kl", type=float, default=0.02)
    parser.add_argument("--tuning-s", type=float, default=120, help="0 for no tuning")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64, help="decoded and timed in each run")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--out", type=Path, default=HERE)
    options = parser.parse_args()
    for name in CASES[options.case][1]:
        if not getattr(options, name):
            parser.error(f"{options.case} needs --{name.replace('_', '-')}")
    return options


def main() -> None:
    options = _options()
    facts = {"date": date.today().isoformat(), "device": asdict(this_device())}
    facts |= {"name": options.name, "memory_bytes": options.memory, "context": options.context}
    facts |= {"prompt_tokens": options.prompt_tokens, "tokens": options.tokens}
    facts["tuning_s"] = options.tuning_s
    found = facts | CASES[options.case][0](Subject(options))
    key = f"{options.name}, {options.prompt_tokens}, {this_device().isa}"
    add_result(options.out / "long_prompts.json", options.case, key, found, render)


if __name__ == "__main__":
    main()
