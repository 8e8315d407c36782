"""Builds the target for another runtime, from its plugin or from the file that describes it."""

import os
from collections.abc import Mapping
from pathlib import Path

from pinfer_tune.deploy.options import DEFAULT_CONTEXT, SearchOptions, Setup
from pinfer_tune.deploy.prepare import BUILTIN
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.hooks import registry
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.described_server import open_described
from pinfer_tune.targets.external.knobs import Space, narrowed
from pinfer_tune.targets.external.program import Job, Program, Runtime
from pinfer_tune.targets.external.target import RuntimeTarget

_ENGINE_OPTIONS = {
    "vram_bytes": "--vram", "quant": "--quant", "max_error": "--max-error", "backend": "--backend",
    "store_dir": "--store-dir", "profile": "--profile",
}  # fmt: skip


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml") or "/" in name


def open_program(name: str, job: Job) -> Program:
    """`name` is a plugin's, or the path of a description."""
    if _is_file(name):
        return open_described(user_path(name), job)
    runtime: Runtime = registry.runtime(name)
    return runtime.open(job)


def build_target(
    name: str,
    folder: Path | None,
    model: str,
    knobs: Mapping[str, str],
    setup: Setup,
    options: SearchOptions,
    reporter: Reporter,
) -> RuntimeTarget:
    """`name` is --runtime, `folder` is --runtime-path, and `knobs` are the runtime's own."""
    for field, flag in _ENGINE_OPTIONS.items():
        if getattr(setup, field):
            reporter.note(f"Warning: {flag} has no effect with --runtime.")
    if setup.memory_bytes == 0:
        raise InputError("--memory must be more than 0")
    if model not in (BUILTIN, "") and os.path.exists(user_path(model)):  # noqa: PTH110 (names may be long)
        model = str(user_path(model).absolute())
    job = Job(
        model=None if model == BUILTIN else model,
        folder=folder and user_path(folder),
        texts=read_texts(setup.text),
        objective=options.objective.name,
        context=setup.context or DEFAULT_CONTEXT,
        memory_bytes=setup.memory_bytes,
        # The limits in the user's own file are a budget that they asked for. A plugin has none.
        max_kl=setup.max_kl if _is_file(name) else setup.max_kl or 0.0,
        time_s=options.time_s,
        reporter=reporter,
        workload=options.workload,
    )
    program = open_program(name, job)
    space = Space(narrowed(program.knobs, knobs), program.allows)
    if not program.allows(space.default.root):
        values = ", ".join(f"{knob}={value}" for knob, value in space.default.root.items())
        raise InputError(f"the default config breaks a constraint of {program.name}: {values}")
    target = RuntimeTarget(
        job, program, space, options.objective, reporter, own_description=_is_file(name)
    )
    for word in (target.model, *target.launch(space.default)[0].arguments):
        if word.encode(errors="replace").decode() != word:
            raise InputError(f"{word!a} or the locale is not UTF-8, so tuned.json cannot hold it")
    return target
