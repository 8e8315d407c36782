"""The conformance suites, which any backend can run under pytest.

class TestMine(BackendSuite):
    backend = "mine"
"""

from pinfer_tune.testing.backends import BackendSuite
from pinfer_tune.testing.hosts import HostSuite

__all__ = ["BackendSuite", "HostSuite"]
