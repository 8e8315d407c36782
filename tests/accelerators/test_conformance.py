from support import with_sample_types

from pinfer_tune.testing import BackendSuite, HostSuite


class TestOpencl(BackendSuite):
    backend = "opencl"


class TestOpenclHost(HostSuite):
    backend = "opencl"


class TestOnnx(BackendSuite):
    backend = with_sample_types("onnx")
