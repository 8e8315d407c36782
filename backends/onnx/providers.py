"""Opens sessions on an execution provider, and finds out which one really runs them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import onnxruntime as ort
from pinfer_tune.backends.onnx.graph import build_graph

from pinfer_tune.model.weight_types import Floats
from pinfer_tune.plugin import InputError, Layout, Processor
from pinfer_tune.system.errors import unknown

_VARIABLE, _SUFFIX = "PINFER_TUNE_ONNX_PROVIDER", "ExecutionProvider"
_FATAL_ONLY = 4  # a log level; other errors reach us as exceptions


@dataclass(frozen=True)
class Provider:
    name: str
    kind: Literal["npu", "cpu", "unknown"]
    options: Mapping[str, str]
    plugin: str = ""  # the module that supplies it, if it is not built into onnxruntime
    device: Any = field(default=None, repr=False)  # of a plugin, once that is registered

    @property
    def is_installed(self) -> bool:
        if self.plugin:
            return find_spec(self.plugin) is not None
        return self.name + _SUFFIX in ort.get_available_providers()

    @property
    def uses_weights_in_place(self) -> bool:
        """Every other provider compiles its own copy, even when a CPU emulates its device."""
        return self.name == "CPU"


_CORE_ML = {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndNeuralEngine"}
_PROVIDERS = (  # the best first
    # The plugin refuses enable_htp_fp16_precision unless the chip's model is given too.
    Provider("QNN", "npu", {"backend_type": "htp"}, "onnxruntime_qnn"),
    Provider("QNN", "npu", {"backend_type": "htp", "enable_htp_fp16_precision": "1"}),
    Provider("OpenVINO", "npu", {}, "onnxruntime_ep_openvino"),
    Provider("OpenVINO", "npu", {"device_type": "NPU"}),
    Provider("CoreML", "unknown", _CORE_ML),  # it may use the CPU, and does not tell
    Provider("CPU", "cpu", {}),
)


def open_session(
    provider: Provider, model: bytes, weights: Mapping[str, Any], profile: Path | None = None
) -> Any:
    """`weights` are OrtValues. The CPU uses them in place, so the caller keeps them alive."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    options.enable_cpu_mem_arena = False
    options.add_external_initializers(list(weights), list(weights.values()))
    if provider.uses_weights_in_place:
        options.add_session_config_entry("session.disable_prepacking", "1")
        for name, value in weights.items():
            options.add_initializer(name, value)
    else:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if provider.plugin:
        options.add_provider_for_devices([provider.device], dict(provider.options))
        return ort.InferenceSession(model, options, enable_fallback=False)
    wanted = [(provider.name + _SUFFIX, dict(provider.options))]
    return ort.InferenceSession(model, options, providers=wanted, enable_fallback=False)


def ort_values(arrays: Mapping[str, Floats]) -> dict[str, Any]:
    return {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}


def _providers_that_ran(provider: Provider) -> set[str]:
    """Runs a small graph, and returns the providers that ONNX Runtime's profile names."""
    size = 32
    model = build_graph(Layout("f16", "tile", "silu", True, size, 1, size), size, 1)
    weights = ort_values({name: np.eye(size, dtype=np.float32) for name in ("gate", "up", "down")})
    with TemporaryDirectory() as folder:
        opened = open_session(provider, model, weights, Path(folder, "profile"))
        opened.run(None, {one.name: np.ones(one.shape, np.float32) for one in opened.get_inputs()})
        events = json.loads(Path(opened.end_profiling()).read_bytes())
    named = (event.get("args", {}).get("provider") for event in events)
    return {name.removesuffix(_SUFFIX) for name in named if name}


def _with_plugin_device(provider: Provider, *, named: bool) -> Provider:
    """Without an NPU, a plugin may offer to emulate one on the CPU. That is used only if named."""
    name = provider.name + _SUFFIX
    if not any(device.ep_name == name for device in ort.get_ep_devices()):
        # It can be registered only once, and QNN takes the name that is given here as its own.
        library = import_module(provider.plugin).get_library_path()
        ort.register_execution_provider_library(name, library)
    offered = [device for device in ort.get_ep_devices() if device.ep_name == name]
    devices = {one.device.type.name.lower(): one for one in reversed(offered)}  # the first wins
    if "npu" in devices:
        return replace(provider, device=devices["npu"])
    if named and "cpu" in devices:
        return replace(provider, device=devices["cpu"], kind="cpu")
    raise InputError("its plugin finds no NPU")


def _try_provider(provider: Provider, *, named: bool) -> Provider | str:
    """The provider, ready for use, or else why it cannot run the graph."""
    try:
        ready = _with_plugin_device(provider, named=named) if provider.plugin else provider
        ran = _providers_that_ran(ready)
    except Exception as error:  # the runtime's errors have no class in common
        return " ".join(str(error).split())
    return ready if ran == {provider.name} else f"the graph ran on {' and '.join(sorted(ran))}"


def _installed_providers() -> list[Provider]:
    """A plugin takes the place of the built-in provider that has the same name."""
    found: dict[str, Provider] = {}
    for provider in _PROVIDERS:
        if provider.name not in found and provider.is_installed:
            found[provider.name] = provider
    return list(found.values())


@cache
def chosen_provider() -> tuple[Provider, Processor]:
    """The provider that the user names, or else the best one that runs a whole graph."""
    wanted = os.environ.get(_VARIABLE, "").strip().lower().removesuffix(_SUFFIX.lower())
    names = {provider.name.lower(): provider.name for provider in _PROVIDERS}
    if wanted and wanted not in names:
        raise unknown(_VARIABLE, wanted, names)
    failures: list[str] = []
    for candidate in (one for one in _installed_providers() if wanted in ("", one.name.lower())):
        provider = _try_provider(candidate, named=bool(wanted))
        if isinstance(provider, str):
            failures.append(f"{candidate.name}: {provider}")
            continue
        name = f"{provider.name}{_SUFFIX} of ONNX Runtime {ort.__version__}"
        if provider.kind == "cpu" and not wanted:
            name += f" ({'; '.join(failures) or 'an NPU needs its QNN or OpenVINO provider'})"
        return provider, Processor(provider.kind, name)
    cause = "; ".join(failures) or f"{names[wanted]}: it is not installed"
    raise InputError(f"no provider runs the graph ({cause})")
