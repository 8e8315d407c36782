"""Execution providers that come in a package of their own, and must be registered to be seen."""

from importlib import import_module
from typing import Any

import onnxruntime as ort


def plugin_devices(module: str, provider: str) -> dict[str, Any]:
    """The first device of each kind (npu, gpu or cpu) that the provider in this module offers."""
    if not any(device.ep_name == provider for device in ort.get_ep_devices()):
        # It can be registered only once, and QNN takes the name that is given here as its own.
        ort.register_execution_provider_library(provider, import_module(module).get_library_path())
    offered = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    return {device.device.type.name.lower(): device for device in reversed(offered)}
