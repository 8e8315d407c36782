"""One timed run of a fork of llama.cpp. It reads a job as JSON, and prints the result as JSON.

The job names a checkout whose shared libraries are already built, somewhere under its `build/`.
Forks lay their options out differently, so a few lines of C that set them are compiled against the
fork's own header. It imports nothing from pinfer-tune.
"""

import importlib
import json
import re
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from cffi import FFI

_CALLS = "bool load(const char *path); void clear(void); float *step(int32_t *ids, int n, int at);"
_GLUE = """
#include <llama.h>
static struct llama_context *context;

static bool load(const char *path) {{
    llama_backend_init();
    struct llama_model_params model = llama_model_default_params();
    struct llama_context_params settings = llama_context_default_params();
    {options}
    struct llama_model *loaded = llama_model_load_from_file(path, model);
    return loaded && (context = llama_init_from_model(loaded, settings));
}}

static void clear(void) {{ {clear}; }}

static float *step(int32_t *ids, int n, int at) {{
    return llama_decode(context, {batch}) ? NULL : llama_get_logits_ith(context, -1);
}}
"""
# ik_llama.cpp kept the calls that llama.cpp had when it was forked.
_DIALECTS = {
    "older": {
        "clear": "llama_kv_cache_clear(context)",
        "batch": "llama_batch_get_one(ids, n, at, 0)",
    },
    "newer": {
        "clear": "llama_memory_clear(llama_get_memory(context), false)",
        "batch": "llama_batch_get_one(ids, n)",
    },
}


def kernel_count(file: str, name: str) -> int:
    match = re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())
    assert match
    return int(match[1])


def compiled(job: dict[str, Any]) -> Any:
    fork, builder = Path(job["fork"]).resolve(), FFI()
    library = next((fork / "build").rglob("libllama.so"))
    options = (
        f"{struct}.{name} = {int(value)};"
        for struct in ("model", "settings")
        for name, value in job[struct].items()
    )
    builder.cdef(_CALLS)
    builder.set_source(
        "fork_glue",
        _GLUE.format(options="".join(options), **_DIALECTS[job["dialect"]]),
        include_dirs=[str(fork / "include"), str(fork / "ggml" / "include")],
        extra_link_args=[str(library), f"-Wl,-rpath,{library.parent}"],
    )
    with TemporaryDirectory() as folder:
        builder.compile(folder)
        sys.path.insert(0, folder)
        return importlib.import_module("fork_glue")


class Fork:
    def __init__(self, glue: Any, job: dict[str, Any]) -> None:
        self._glue, self._vocab, self._batch = glue, job["vocab"], job["settings"]["n_batch"]
        if not glue.lib.load(job["gguf"].encode()):
            raise SystemExit(f"cannot load {job['gguf']}")
        self._position = 0

    def clear(self) -> None:
        self._glue.lib.clear()
        self._position = 0

    def step(self, tokens: list[int]) -> float:
        """The seconds to take tokens, and choose the next."""
        started = time.perf_counter()
        for first in range(0, len(tokens), self._batch):
            ids = tokens[first : first + self._batch]
            if not (found := self._glue.lib.step(ids, len(ids), self._position)):
                raise SystemExit("llama_decode failed")
            self._position += len(ids)
        self.logits = np.frombuffer(self._glue.ffi.buffer(found, 4 * self._vocab), np.float32)
        self.logits.argmax()
        return time.perf_counter() - started


def run(job: dict[str, Any]) -> dict[str, Any]:
    """The twin of `time_ours` in own_run.py."""
    glue = compiled(job)
    interpreter_kib = kernel_count("status", "VmRSS")
    fork = Fork(glue, job)
    if job["rehearsal"]:
        fork.step(job["rehearsal"])
        fork.step(job["rehearsal"][:1])
        fork.clear()
    prompt_s = fork.step(job["prompt"]) if job["prompt"] else None
    for token in job["warm_up"]:
        fork.step([token])
    read_before = kernel_count("io", "read_bytes")
    decode_s, count = sum(fork.step([token]) for token in job["tokens"]), len(job["tokens"])
    return {
        "tokens_per_s": count / decode_s,
        "prefill_tokens_per_s": prompt_s and len(job["prompt"]) / prompt_s,
        "read_bytes_per_token": (kernel_count("io", "read_bytes") - read_before) / count,
        "resident_bytes": 1024 * (kernel_count("status", "VmRSS") - interpreter_kib),
        "logits": fork.logits[: job["logits"]].tolist(),
    }


def main() -> None:
    job = json.load(sys.stdin)
    with redirect_stdout(sys.stderr):
        result = run(job)
    print("\n" + json.dumps(result))  # the fork's C may have printed too


if __name__ == "__main__":
    main()
