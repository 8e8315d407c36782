from support import with_sample_types

from pinfer_tune.testing import BackendSuite


class TestOpencl(BackendSuite):
    backend = "opencl"


class TestOnnx(BackendSuite):
    backend = with_sample_types("onnx")
