"""Opens sessions on an execution provider, and finds out which one really runs them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import onnxruntime as ort
from pinfer_tune.backends.onnx.graph import graph

from pinfer_tune.errors import InputError, unknown
from pinfer_tune.model.quants import Floats
from pinfer_tune.plugin import Layout, Processor

_VARIABLE, _SUFFIX = "PINFER_TUNE_ONNX_PROVIDER", "ExecutionProvider"
_FATAL_ONLY = 4  # the exception says the rest


@dataclass(frozen=True)
class Provider:
    name: str
    kind: Literal["npu", "cpu", "unknown"]
    options: Mapping[str, str]


_CORE_ML = {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndNeuralEngine"}
_PROVIDERS = (  # the best first
    Provider("QNN", "npu", {"backend_type": "htp", "enable_htp_fp16_precision": "1"}),
    Provider("OpenVINO", "npu", {"device_type": "NPU"}),
    Provider("CoreML", "unknown", _CORE_ML),  # it may use the CPU, and does not tell
    Provider("CPU", "cpu", {}),
)


def session(
    provider: Provider, model: bytes, weights: Mapping[str, Any], profile: Path | None = None
) -> Any:
    """`weights` are OrtValues. The CPU uses them in place, so the caller keeps them alive."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    options.enable_cpu_mem_arena = False
    options.add_external_initializers(list(weights), list(weights.values()))
    if provider.kind == "cpu":
        options.add_session_config_entry("session.disable_prepacking", "1")
        for name, value in weights.items():
            options.add_initializer(name, value)
    else:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    wanted = [(provider.name + _SUFFIX, dict(provider.options))]
    return ort.InferenceSession(model, options, providers=wanted, enable_fallback=False)


def ort_values(arrays: Mapping[str, Floats | None]) -> dict[str, Any]:
    return {
        name: ort.OrtValue.ortvalue_from_numpy(array)
        for name, array in arrays.items()
        if array is not None
    }


def _ran_on(provider: Provider) -> set[str]:
    """The providers that the runtime's own profile names, for a small graph of our kind."""
    size = 32
    model = graph(Layout("f16", "tile", "silu", True, size, 1, size), size, 1)
    weights = ort_values({name: np.eye(size, dtype=np.float32) for name in ("gate", "up", "down")})
    with TemporaryDirectory() as folder:
        opened = session(provider, model, weights, Path(folder, "profile"))
        opened.run(None, {one.name: np.ones(one.shape, np.float32) for one in opened.get_inputs()})
        events = json.loads(Path(opened.end_profiling()).read_bytes())
    named = (event.get("args", {}).get("provider") for event in events)
    return {name.removesuffix(_SUFFIX) for name in named if name}


def _failure(provider: Provider) -> str | None:
    if provider.name + _SUFFIX not in ort.get_available_providers():
        return "this build of onnxruntime lacks it"
    try:
        ran = _ran_on(provider)
    except Exception as error:  # the runtime's errors have no class in common
        return " ".join(str(error).split())
    return None if ran == {provider.name} else f"the graph ran on {' and '.join(sorted(ran))}"


@cache
def chosen_provider() -> tuple[Provider, Processor]:
    """The best that runs a whole graph, or the one that the user names."""
    wanted = os.environ.get(_VARIABLE, "").strip().lower().removesuffix(_SUFFIX.lower())
    candidates = [one for one in _PROVIDERS if wanted in ("", one.name.lower())]
    if not candidates:
        raise unknown(_VARIABLE, wanted, [one.name.lower() for one in _PROVIDERS])
    failures: list[str] = []
    for provider in candidates:
        if not (failure := _failure(provider)):
            name = f"{provider.name}{_SUFFIX} of ONNX Runtime {ort.__version__}"
            if provider.kind == "cpu" and not wanted:
                name += f" ({'; '.join(failures) or 'an NPU needs its QNN or OpenVINO build'})"
            return provider, Processor(provider.kind, name)
        if wanted or provider.name + _SUFFIX in ort.get_available_providers():
            failures.append(f"{provider.name}: {failure}")
    raise InputError(f"no provider runs the graph ({'; '.join(failures)})")
