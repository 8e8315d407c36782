import pytest
from support import need

from pinfer_tune.hooks import registry


@pytest.fixture(scope="module", params=["opencl", "onnx"])
def accelerator(request):
    reason = registry.installed(request.param).unavailable()
    need(not reason, reason)
    return request.param
