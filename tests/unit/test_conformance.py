from pinfer_tune.testing import BackendSuite


class TestNative(BackendSuite):
    backend = "native"


class TestReference(BackendSuite):
    backend = "reference"
