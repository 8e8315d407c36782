"""What must be the same for one run's trials to count in another."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pinfer_tune
from pinfer_tune.deploy.options import Setup
from pinfer_tune.engine.profile import Profile
from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import disk_of, this_device
from pinfer_tune.system import _native
from pinfer_tune.system.memo import digest
from pinfer_tune.system.units import GIB
from pinfer_tune.targets.engine.problem import Problem


def code_digest(backends: Iterable[str] = ()) -> str:
    """The files themselves, since a checkout changes while its version stays."""
    sources = sorted(Path(pinfer_tune.__file__).parent.rglob("*.py"))
    sources = [path for path in sources if not {"backends", "plugins"} & set(path.parts[-3:-1])]
    files = (*sources, Path(_native.__file__))
    contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    return digest(contents, [registry.code_digest(name) for name in backends])


def device_kind(folder: Path) -> dict[str, Any]:
    """The same on identical devices, whose kernels may keep a little more or less memory."""
    device = asdict(this_device())
    memory_gib = round(2 * device.pop("memory_bytes") / GIB) / 2
    return device | {"memory_gib": memory_gib, "disk": disk_of(folder)}


def identity(problem: Problem, setup: Setup) -> dict[str, Any]:
    prepared, knobs = problem.prepared, problem.knobs
    assert prepared.profile
    profile = Profile(prepared.profile)
    counts = hashlib.sha256(profile.counts(prepared.store).tobytes()).hexdigest()
    # A budget that the user left open matters only where the model does not fit in it.
    memory = setup.memory_bytes or problem.space().budgets()[1] - prepared.process_bytes
    accelerators = {
        name: [offload.processor.name, offload.vram_bytes]
        for name, offload in prepared.offloads.items()
    }
    return {
        "model": [prepared.store.folder.name, counts, profile.evaluation()],
        "device": [device_kind(prepared.store.folder), prepared.backend, accelerators],
        "code": code_digest([prepared.backend, *accelerators]),
        "budget": problem.budget.model_dump() | {"memory_bytes": memory},
        "space": [knobs.fixed, knobs.bounds, {o.name: o.setting.knobs for o in problem.options}],
        "objective": asdict(problem.objective),
    }
