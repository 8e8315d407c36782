"""What a setup says about accelerators, apart from the rest of it."""

from dataclasses import dataclass, replace

from pinfer_tune.deploy.options import Knobs, Setup, knob_name
from pinfer_tune.engine.knobs import ACCELERATOR_KNOBS
from pinfer_tune.engine.support import lacking
from pinfer_tune.hooks import registry
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter


@dataclass(frozen=True)
class RequestedKnobs:
    on_cpu: Setup  # the rest, for packing, profiling and calibrating
    knobs: Knobs  # all of them, with any accelerator that --backend names
    free: bool  # no backend is named, so a search may look for an accelerator

    @classmethod
    def of(cls, setup: Setup) -> "RequestedKnobs":
        knobs, backend = Knobs.parse(setup.knobs), setup.backend
        if backend in registry.accelerators():
            if knobs.fixed.setdefault("accelerator", backend) != backend:
                raise InputError("--backend and --set accelerator= disagree; give one of them")
            backend = None
        free = not backend and "accelerator" not in knobs.fixed
        # What an accelerator holds may be what lets a threshold fit.
        others = ("hot_neuron_threshold",) if knobs.fixed.get("accelerator") else ()
        kept = {
            name: value
            for name, value in setup.knobs.items()
            if knob_name(name) not in (*ACCELERATOR_KNOBS, *others)
        }
        return cls(replace(setup, backend=backend, knobs=kept), knobs, free)

    @property
    def named(self) -> str:
        return str(self.knobs.fixed.get("accelerator", ""))

    def warn_of_idle_knobs(self, reporter: Reporter) -> None:
        """For where no accelerator is used."""
        given = {*self.knobs.fixed, *self.knobs.bounds} & set(ACCELERATOR_KNOBS[1:])
        for name in sorted(given) + ["--vram"] * (self.on_cpu.vram_bytes is not None):
            reporter.note(f"Warning: {name} has no effect, since no accelerator is in use.")


def check_able(accelerator: str, packing: Packing) -> None:
    if lacks := lacking(registry.accelerator(accelerator), packing):
        hint = "; try --quant q4_0" if packing.quant == "own" else ""
        raise InputError(f"the backend {accelerator} does not support {lacks}{hint}")
