"""A model that is ready to run, with all that an engine for it is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pinfer_tune.cost.typical import dense_trace, typical
from pinfer_tune.deploy.activation import check_activation
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.engine.accelerator.placement import Offload
from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.engine.profile import Profile, halves
from pinfer_tune.engine.support import check_support
from pinfer_tune.engine.trace import Trace
from pinfer_tune.hooks import registry
from pinfer_tune.measure.backends import TRUSTED
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.store.store import Store


def speed_label(model: ModelSpec, params: Params, offloads: Mapping[str, Offload]) -> str | None:
    """What a reader must know about a speed, such as that it is synthetic or emulated."""
    offload, labels = offloads.get(params.accelerator), [model.label]
    if offload and offload.processor.kind == "cpu":
        labels.append(f"{params.accelerator} emulated on the CPU")
    if params.whole_token and (host := registry.device_host(params.accelerator)):
        mixers = model.with_kv_type(params.kv_type).distinct_mixers
        kinds = {mixer.kind.replace("_", " ") for mixer in mixers if not host.has_mixer(mixer)}
        labels += (f"{kind} on the CPU" for kind in sorted(kinds))
    return ", ".join(filter(None, labels)) or None


@dataclass(frozen=True)
class Prepared:
    """A packed model, with the backend, the context and the budget that it runs with."""

    model: str
    store: Store
    backend: str  # the CPU's
    context: int
    memory_bytes: int
    process_bytes: int
    profile: Path | None = None
    calibration: Path | None = None
    trace: Path | None = None  # a predictor's, in place of the profile's
    offloads: Mapping[str, Offload] = field(default_factory=dict)

    def fitter(self) -> Fitter:
        backend = registry.backend(self.backend)
        memory = MemoryModel(
            self.store.packing, backend, self.context, self.process_bytes, self.offloads
        )
        counts = Profile(self.profile).counts(self.store) if self.profile else None
        return Fitter(memory, self.memory_bytes, counts)

    def spec(self, params: Params) -> EngineSpec:
        check_support(registry.backend(self.backend), self.store.packing, params)
        return EngineSpec(
            self.store.folder, self.profile, self.backend, self.context, params, self.calibration
        )

    def spare_bytes(self, params: Params) -> int:
        """What the budget has beyond the config's plan."""
        return max(self.memory_bytes - self.fitter().plan(params).total_bytes, 0)

    def label(self, params: Params) -> str | None:
        return speed_label(self.store.architecture, params, self.offloads)

    def trace_for(self, selector: str) -> Trace:
        """What a threshold or routing slack skips is in no trace: it is modelled as computed."""
        if self.trace:
            return Profile(self.trace).trace(self.store)
        if not (self.store.architecture.main_ffn.top_k or selector == "gate_first"):
            return dense_trace(self.store.packing)
        if self.profile and Profile(self.profile).has_counts():
            return Profile(self.profile).trace(self.store)
        return typical(self.store.packing)[1]

    def evaluation(self) -> tuple[list[int], list[int]]:
        assert self.profile
        return halves(Profile(self.profile).evaluation())

    def reference(self, params: Params) -> EngineSpec:
        """The same model at the same precision, with nothing skipped, on a backend of our own."""
        kept = params.model_dump(include={"threads", "chunk_size", "io_depth"})
        ours = self if self.backend in TRUSTED else replace(self, backend=TRUSTED[0])
        return ours.spec(
            ours.fitter().nearest(kept | {"selector": self.store.architecture.selectors[0]})
        )

    def check_activation(self) -> None:
        def reference(context: int) -> EngineSpec:
            left = self.memory_bytes - self.process_bytes  # for a worker, beside this process
            short = replace(self, context=context, memory_bytes=left, profile=None, offloads={})
            return short.reference(short.fitter().nearest({}))

        check_activation(self.model, self.store, self.context, reference)
