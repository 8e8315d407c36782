"""One timed run of llama.cpp. It reads a job as JSON, and prints the result as JSON.

It runs under a Python that has llama-cpp-python, and imports nothing from pinfer-tune.

A memory budget is emulated, since a real cap needs privileges: the model is mapped without
repacking, and between tokens, untimed, its resident pages are trimmed to what the budget leaves.
That favours llama.cpp. Eviction is free, memory is unlimited within a token, and the Python
interpreter around it is not counted.
"""

import ctypes
import json
import mmap
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

PAGE = mmap.PAGESIZE
CHUNK = 16  # pages that are kept or dropped together: what one fault maps
DECAY = 0.5 ** (1 / 16)
MADV_POPULATE_READ = 22  # Linux 5.14

libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]


def kernel_count(file: str, name: str) -> int:
    match = re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())
    assert match
    return int(match[1])


def runs(chosen: NDArray[np.bool_]) -> list[list[int]]:
    """The [start, end) of each run of true values."""
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist()


class Trimmer:
    """Keeps the pages with the highest score. Each rule is better informed than a kernel is.

    fixed    everything but the FFN, and then the FFN in file order
    decay    the decayed number of tokens that touched the page
    """

    def __init__(self, path: Path, rule: str, ffn_ranges: list[list[int]]) -> None:
        self._rule, self._file = rule, path.open("rb")
        self._view = np.memmap(path, np.uint8, "r")  # never read: it only serves mincore
        self._pages = -(-len(self._view) // (PAGE * CHUNK)) * CHUNK
        self._maps = []  # llama.cpp's own: address, length and first page
        for line in Path("/proc/self/maps").read_text().splitlines():
            addresses, _, where = line.split()[:3]
            start, end, offset = (int(number, 16) for number in (*addresses.split("-"), where))
            if line.endswith(str(path)) and start != self._view.ctypes.data:
                self._maps.append((start, end - start, offset // PAGE))
        self._touches: list[NDArray[np.bool_]] = []
        self._scores = -np.arange(self._pages // CHUNK) * 1e-9
        for start, end in ffn_ranges:
            self._scores[start // (PAGE * CHUNK) + 1 : end // (PAGE * CHUNK)] -= 1

    def _resident(self) -> NDArray[np.uint8]:
        """Pages in memory, for each chunk."""
        flags = np.zeros(self._pages, np.uint8)
        if libc.mincore(self._view.ctypes.data, len(self._view), flags.ctypes.data):
            raise OSError(ctypes.get_errno(), "mincore")
        return (flags & 1).reshape(-1, CHUNK).sum(axis=1)

    def _touched(self) -> NDArray[np.bool_]:
        touched = np.zeros(self._pages, np.bool_)
        with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
            for address, length, first in self._maps:
                entries = os.pread(file.fileno(), length // PAGE * 8, address // PAGE * 8)
                touched[first : first + length // PAGE] = np.frombuffer(entries, np.int64) < 0
        return touched.reshape(-1, CHUNK).all(axis=1)

    def _advise(self, start: int, end: int, advice: int) -> None:
        for address, length, first in self._maps:
            low, high = max(start, first), min(end, first + length // PAGE)
            if low < high:
                libc.madvise(address + (low - first) * PAGE, (high - low) * PAGE, advice)

    def rehearse(self, peer: "Peer", tokens: list[int]) -> None:
        """Learns which pages each token touches, in a pass of its own.

        Seeing a touch takes unmapping every page first. In the timed pass, that would charge
        llama.cpp a page fault even for what is resident.
        """
        for token in tokens if self._rule == "decay" else ():
            self._advise(0, self._pages, mmap.MADV_DONTNEED)
            peer.step([token])
            self._touches.append(self._touched())
        peer.clear()

    def _map_resident(self) -> None:
        """Spares llama.cpp the faults on pages that were unmapped, but stayed in memory."""
        for start, end in runs(self._resident() == CHUNK):
            self._advise(start * CHUNK, end * CHUNK, MADV_POPULATE_READ)

    def trim(self, budget_bytes: int) -> int:
        """Call it after each token. Returns the bytes still resident."""
        if self._touches:
            self._scores = self._scores * DECAY + self._touches.pop(0)
        order, allowed = np.argsort(-self._scores, kind="stable"), budget_bytes
        # The kernel drops only whole folios, which may be larger than a chunk.
        while (
            held := int((resident := self._resident()).sum()) * PAGE
        ) > budget_bytes and allowed > 0:
            dropped = np.ones(len(order), np.bool_)
            dropped[order[np.cumsum(resident[order]) * PAGE <= allowed]] = False
            for start, end in runs(dropped):
                self._advise(start * CHUNK, end * CHUNK, mmap.MADV_DONTNEED)
                size = (end - start) * CHUNK * PAGE
                os.posix_fadvise(
                    self._file.fileno(), start * CHUNK * PAGE, size, os.POSIX_FADV_DONTNEED
                )
            allowed -= max(int(self._resident().sum()) * PAGE - budget_bytes, 1 << 20)
        self._map_resident()
        return held


class Peer:
    def __init__(self, job: dict[str, Any]) -> None:
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.n_gpu_layers = 0
        options.use_extra_bufts = job["repack"]
        options.load_mode = (
            llama.LLAMA_LOAD_MODE_MMAP if job["rule"] else llama.LLAMA_LOAD_MODE_NONE
        )
        self._model = llama.llama_model_load_from_file(os.fsencode(job["gguf"]), options)
        if not self._model:
            raise SystemExit(f"cannot load {job['gguf']}")
        self._vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._context = None
        self.open_context(job)

    def open_context(self, job: dict[str, Any]) -> None:
        if self._context:
            llama.llama_free(self._context)
        settings = llama.llama_context_default_params()
        settings.n_ctx = job["context"]
        settings.n_batch = settings.n_ubatch = job["batch"]
        settings.n_threads = settings.n_threads_batch = job["threads"]
        settings.flash_attn_type = int(job["flash_attention"])
        self._context = llama.llama_init_from_model(self._model, settings)

    def logits(self) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), (self._vocab,))

    def step(self, tokens: list[int]) -> float:
        """The seconds to take tokens, and choose the next."""
        ids, started = (llama.llama_token * len(tokens))(*tokens), time.perf_counter()
        if llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        self.logits().argmax()
        return time.perf_counter() - started

    def all_logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary], for tokens that are taken in one batch."""
        ids = (llama.llama_token * len(tokens))(*tokens)
        batch = llama.llama_batch_get_one(ids, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        shape = len(tokens), self._vocab
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape).copy()

    def clear(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)


def build() -> str:
    return f"llama-cpp-python {llama.__version__}, {llama.llama_print_system_info().decode()}"


def time_repeats(peer: Peer, job: dict[str, Any]) -> dict[str, Any]:
    """Each repeat reads the prompt, and then decodes the tokens after it."""
    peer.open_context(job)
    for token in job["prompt"][: job["warm_up"]]:
        peer.step([token])
    prompt_s = decode_s = 0.0
    for _ in range(job["repeats"]):
        peer.clear()
        prompt_s += peer.step(job["prompt"])
        decode_s += sum(peer.step([token]) for token in job["tokens"])
    if not np.isfinite(peer.logits()).all():
        raise SystemExit("the logits are not finite")
    return {
        "tokens_per_s": job["repeats"] * len(job["tokens"]) / decode_s,
        "prefill_tokens_per_s": job["repeats"] * len(job["prompt"]) / prompt_s,
        "logits": peer.logits()[: job["logits"]].tolist(),
        "repack": job["repack"],
        "flash_attention": job["flash_attention"],
        "build": build(),
    }


def time_within_budget(job: dict[str, Any]) -> dict[str, Any]:
    interpreter_kib = kernel_count("status", "RssAnon")
    path = Path(job["gguf"]).resolve()
    peer = Peer(job)
    peer.step(job["tokens"][:1])
    peer.clear()
    private_bytes = 1024 * (kernel_count("status", "RssAnon") - interpreter_kib)
    trimmer = Trimmer(path, job["rule"], job["ffn_ranges"]) if job["rule"] else None
    if trimmer:
        trimmer.rehearse(peer, job["tokens"])
    times, held, read_before = [], [], 0
    for index, token in enumerate(job["tokens"]):
        if index == job["warm_up"]:
            read_before = kernel_count("io", "read_bytes")
        times.append(peer.step([token]))
        held.append(
            private_bytes + (trimmer.trim(job["memory_bytes"] - private_bytes) if trimmer else 0)
        )

    timed = times[job["warm_up"] :]
    return {
        "tokens_per_s": len(timed) / sum(timed),
        "memory_bytes": max(held[job["warm_up"] :]),
        "read_bytes_per_token": (kernel_count("io", "read_bytes") - read_before) / len(timed),
        "build": build(),
    }


def convert_to_f16(source: str, target: Path, threads: int) -> str:
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama.LLAMA_FTYPE_MOSTLY_F16, threads
    options.allow_requantize = True
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(options)):
        raise SystemExit(f"cannot convert {source}")
    return str(target)


def save_logits(job: dict[str, Any]) -> None:
    """Those after each token. A converted model is left beside them."""
    path, tokens, step = Path(job["logits_file"]), job["tokens"], job["batch"]
    if job["as_f16"]:
        job["gguf"] = convert_to_f16(job["gguf"], path.with_suffix(".gguf"), job["threads"])
    peer, starts = Peer(job), range(0, len(tokens), step)
    np.save(path, np.vstack([peer.all_logits(tokens[at : at + step]) for at in starts]))


def main() -> None:
    job = json.load(sys.stdin)
    if "logits_file" in job:
        save_logits(job)
        print(json.dumps(None))
        return
    if "repeats" not in job:
        print(json.dumps(time_within_budget(job)))
        return
    peer, settings = Peer(job), job["flash_attentions"]
    print(json.dumps([time_repeats(peer, job | {"flash_attention": one}) for one in settings]))


if __name__ == "__main__":
    main()
