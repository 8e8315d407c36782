"""Execution providers that must be registered, on a mock of ONNX Runtime's plugin interface.

The mock's sessions really run on the CPU provider, so this shows nothing about an NPU.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import need

from pinfer_tune.hooks import registry

MODULES = {"QNN": "onnxruntime_qnn", "OpenVINO": "onnxruntime_ep_openvino"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives a function that installs a plugin with devices of some kinds, and asks the backend."""
    reason = registry.installed("onnx").unavailable()
    need(not reason, reason)
    import onnxruntime as ort

    devices, opened = [], []

    def add_provider(options, chosen, settings):
        assert "enable_htp_fp16_precision" not in settings  # the real QNN plugin refuses it
        opened.extend(chosen)
        options.device = chosen[0]

    class Options(ort.SessionOptions):
        device, add_provider_for_devices = None, add_provider

        def add_session_config_entry(self, key, value):
            if key != "session.disable_cpu_ep_fallback":
                super().add_session_config_entry(key, value)

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers=None, **others):
            assert bool(providers) != bool(options.device)
            super().__init__(model, options, ["CPUExecutionProvider"], **others)
            self.name = options.device.ep_name if options.device else providers[0][0]

        def end_profiling(self):
            path = Path(super().end_profiling())
            path.write_text(json.dumps([{"args": {"provider": self.name}}]))
            return path

    def install(name, *kinds):
        def register(registered_name, path):
            assert path == "library.so"
            for kind in kinds:
                hardware = SimpleNamespace(type=getattr(ort.OrtHardwareDeviceType, kind))
                devices.append(SimpleNamespace(ep_name=registered_name, device=hardware))

        (tmp_path / f"{MODULES[name]}.py").write_text("get_library_path = lambda: 'library.so'")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(ort, "register_execution_provider_library", register)
        return registry.installed("onnx").processor(), [one.device.type.name for one in opened]

    from pinfer_tune.backends.onnx.providers import chosen_provider

    monkeypatch.setattr(ort, "get_ep_devices", lambda: devices)
    monkeypatch.setattr(ort, "SessionOptions", Options)
    monkeypatch.setattr(ort, "InferenceSession", Session)
    chosen_provider.cache_clear()
    yield install
    chosen_provider.cache_clear()
    for module in MODULES.values():
        sys.modules.pop(module, None)


@pytest.mark.parametrize("name", MODULES)
def test_a_plugin_is_registered_and_runs_on_its_npu(install, name):
    processor, opened = install(name, "CPU", "GPU", "NPU")
    assert (processor.kind, opened) == ("npu", ["NPU"])
    assert processor.name.startswith(f"{name}ExecutionProvider")


def test_a_plugin_without_an_npu_is_passed_over(install):
    processor, opened = install("QNN", "CPU")
    assert (processor.kind, opened) == ("cpu", [])
    assert "(QNN: its plugin finds no NPU)" in processor.name


def test_a_named_plugin_without_an_npu_counts_as_emulated(install, monkeypatch):
    monkeypatch.setenv("PINFER_TUNE_ONNX_PROVIDER", "qnn")
    processor, opened = install("QNN", "CPU")
    assert (processor.kind, opened) == ("cpu", ["CPU"])
    assert processor.name.startswith("QNNExecutionProvider")
