"""The `pinfer_benchmark` fixture. Every pytest run loads this file, so it imports only pytest."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pinfer_tune.gate.benchmarker import Benchmarker


@pytest.fixture
def pinfer_benchmark(benchmark: Any, pytestconfig: pytest.Config) -> "Benchmarker":
    """Benchmarks a tuned config or a backend with pytest-benchmark, and records its counters."""
    from pinfer_tune.gate.benchmarker import Benchmarker

    return Benchmarker(benchmark, pytestconfig.getoption("pinfer_timings_only", False))
