"""Races our engine against llama.cpp on one GGUF that is wholly in memory."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from compare import LOG, Peer, Run, race

from pinfer_tune import InputError, Setup
from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.measure.speed import DecodeLimit, decode
from pinfer_tune.system import worker

PROMPT_TOKENS, CONTEXT = 512, 1024
SPEEDS = ("tokens_per_s", "prefill_tokens_per_s")
_WARM_UP_TOKENS, _COMPARED_LOGITS = 8, 1024


@dataclass(frozen=True)
class Effort:
    rounds: int  # each is a fresh process of each engine
    repeats: int  # in a process
    tokens: int  # decoded after each prompt
    prompt_tokens: int = PROMPT_TOKENS


def _time_ours(spec: EngineSpec, job: Run) -> Run:
    """The twin of `time_repeats` in llama_cpp_peer.py."""
    engine, prompt_s, decode_s = open_engine(spec), 0.0, 0.0
    decode(engine, job["prompt"][: job["warm_up"]], DecodeLimit(), [])
    for _ in range(job["repeats"]):
        engine.sequence.reset()
        started = time.perf_counter()
        engine.prefill(job["prompt"])
        engine.output().argmax()
        prompt_s += time.perf_counter() - started
        decode_s += sum(decode(engine, job["tokens"], DecodeLimit(), []))
    return {
        "tokens_per_s": job["repeats"] * len(job["tokens"]) / decode_s,
        "prefill_tokens_per_s": job["repeats"] * len(job["prompt"]) / prompt_s,
        "logits": engine.output().ravel()[: job["logits"]].tolist(),
    }


def _label(run: Run) -> str:
    repacking = "repacked" if run["repack"] else "not repacked"
    return f"{repacking}, {'with' if run['flash_attention'] else 'no'} flash attention"


def _time_peer(peer: Peer, job: Run, repack: bool, *flash_attention: bool) -> list[Run]:
    """One process loads the model once, and is timed with each setting of flash attention."""
    settings = {"repack": repack, "flash_attention": flash_attention[0], "rule": None}
    sizes = {"context": CONTEXT, "batch": PROMPT_TOKENS}
    return list(peer.call(job | settings | sizes | {"flash_attentions": flash_attention}))


def _time_peer_as(peer: Peer, job: Run, tried: Run) -> Run:
    return _time_peer(peer, job, tried["repack"], tried["flash_attention"])[0]


def in_memory(gguf: Path, memory_bytes: int) -> Deployment:
    knobs = {"hot_neuron_threshold": 1, "chunk_size": 256}
    setup = Setup(memory_bytes=memory_bytes, context=CONTEXT, max_kl=0, knobs=knobs)
    return deployment(str(gguf), setup, LOG)


def measure_speed(peer: Peer, text: str, memory_bytes: int, effort: Effort) -> Run:
    deployed, prompt = in_memory(peer.gguf, memory_bytes), effort.prompt_tokens
    tokens = deployed.prepared.store.load_tokenizer().encode(text)[: prompt + effort.tokens]
    if len(tokens) < prompt + effort.tokens:
        raise InputError(f"the text has only {len(tokens)} tokens")
    job = {"prompt": tokens[:prompt], "tokens": tokens[prompt:]}
    counts = {"warm_up": _WARM_UP_TOKENS, "logits": _COMPARED_LOGITS, "repeats": effort.repeats}

    LOG.note("Trying llama.cpp's settings.")
    once = job | counts | {"repeats": 1}
    trial = [run for repack in (True, False) for run in _time_peer(peer, once, repack, False, True)]
    best = [max(trial, key=lambda run: run[speed]) for speed in SPEEDS]
    peers = {_label(run): partial(_time_peer_as, peer, job | counts, run) for run in best}
    LOG.note(f"Racing against llama.cpp: {'; and '.join(peers)}.")
    ours = partial(worker.call, partial(_time_ours, deployed.spec, job | counts))
    runs = race(effort.rounds, ours=ours, **peers)

    # This shows that both engines did the same work.
    correlation = np.corrcoef(runs["ours"][0]["logits"], best[0]["logits"])[0, 1]
    for run in (*trial, *(run for side in runs.values() for run in side)):
        del run["logits"]
    params = deployed.spec.params.model_dump()
    return {"runs": runs, "trial": trial, "params": params, "logit_correlation": float(correlation)}
