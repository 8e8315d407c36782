from pinfer_tune.testing import BackendSuite


class TestOpencl(BackendSuite):
    backend = "opencl"


class TestOnnx(BackendSuite):
    backend = "onnx"
