"""The exporters `json` and `env`: the knobs and the hot set, for someone's own runtime."""

import json
import shlex
from typing import Any

import numpy as np

from pinfer_tune.plugin import Export, ExportJob, InputError, hookimpl
from pinfer_tune.system.quoting import system_bytes

SCHEMA_VERSION = 1
_HOT_SET_FILE = "hot-set.txt"

HotIds = list[list[list[int]]]  # by layer, then expert


def _contents(job: ExportJob) -> tuple[dict[str, Any], dict[str, Any], HotIds]:
    """What the config is for, its knobs, and its hot set."""
    tuned, hot = job.tuned, job.hot_set()
    about = {
        "schema_version": SCHEMA_VERSION,
        "model": tuned.model,
        "weights": tuned.store.weights,
        "quant": tuned.store.quant,
        "order": tuned.store.order,
        "context": tuned.budget.context,
        "memory_bytes": tuned.budget.memory_bytes,
        **dict(zip(("layers", "experts", "neurons"), hot.shape, strict=True)),
    }
    ids = [[np.flatnonzero(expert).tolist() for expert in layer] for layer in hot]
    return about, tuned.params.model_dump(mode="json"), ids


def _export(job: ExportJob, files: dict[str, bytes], knobs: dict[str, Any]) -> Export:
    notes = ["These values were measured on pinfer-tune's engine, not on your runtime."]
    if any(job.tuned.params.sparsity):
        notes.append("The selector's thresholds and predictors are not exported, only its level.")
    return Export(files, carried=list(knobs), notes=notes)


def _shell_word(name: str, value: object) -> str:
    if isinstance(value, list):
        value = ",".join(map(str, value))
    text = str(int(value) if isinstance(value, bool) else value)
    if "\0" in text:
        raise InputError(f"{name} holds a NUL character, which no environment variable can")
    return shlex.quote(text)


class JsonExporter:
    name = "json"

    def export(self, job: ExportJob) -> Export:
        about, knobs, ids = _contents(job)
        # A line for each key: indenting would give one to each of the many ids.
        content = about | {"params": knobs, "hot_set": ids}
        lines = (f'  "{key}": {json.dumps(value)}' for key, value in content.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        return _export(job, {"pinfer-tune.json": text.encode()}, knobs)


class EnvExporter:
    name = "env"

    def export(self, job: ExportJob) -> Export:
        about, knobs, ids = _contents(job)
        # The hot set would pass Linux's limit of 128 KiB for a variable, so it has a file.
        values = about | knobs | {"hot_set": job.out / _HOT_SET_FILE}
        variables = (f"PINFER_{k.upper()}={_shell_word(k, v)}\n" for k, v in values.items())
        rows = (
            " ".join(map(str, [layer, expert, *neurons])) + "\n"
            for layer, experts in enumerate(ids)
            for expert, neurons in enumerate(experts)
        )
        files = {
            "pinfer-tune.env": system_bytes("".join(variables)),  # a path need not be UTF-8
            _HOT_SET_FILE: "".join(rows).encode(),
        }
        return _export(job, files, knobs)


@hookimpl
def pinfer_tune_exporters() -> list[JsonExporter | EnvExporter]:
    return [JsonExporter(), EnvExporter()]
