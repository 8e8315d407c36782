"""One timed run of our engine. A worker imports this file alone, and so has a user's memory."""

import time
from typing import Any

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.speed import DecodeLimit, decode
from pinfer_tune.store.store import Store
from pinfer_tune.system.process import peak_rss_bytes


def time_ours(spec: EngineSpec, job: dict[str, Any]) -> dict[str, Any]:
    """The twin of `run` in fork_peer.py."""
    held, engine = load_as_deployed(Store.open(spec.store).tokenizer), open_engine(spec)
    if job["rehearsal"]:
        engine.prefill(job["rehearsal"])
        decode(engine, job["rehearsal"][:1], DecodeLimit(), [])
        engine.sequence.reset()
    started = time.perf_counter()
    if job["prompt"]:
        engine.prefill(job["prompt"])
        engine.output().argmax()
    prompt_s, prompt_bytes = time.perf_counter() - started, engine.counters().read_bytes
    decode(engine, job["warm_up"], DecodeLimit(), [])
    before, tokens = engine.counters(), len(job["tokens"])
    decode_s = sum(decode(engine, job["tokens"], DecodeLimit(), []))
    counters = engine.counters() - before
    del held
    return {
        "tokens_per_s": tokens / decode_s,
        "prefill_tokens_per_s": len(job["prompt"]) / prompt_s,
        "prompt_read_bytes": prompt_bytes,
        "read_bytes_per_token": counters.read_bytes / tokens,
        "hit_rate": counters.hit_rate,
        "resident_bytes": peak_rss_bytes(),
        "logits": engine.output()[: job["logits"]].tolist(),
    }
