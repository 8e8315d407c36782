"""counters.json is committed, so what this suite saves names no machine and no checkout."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_machine_info():
    return {}


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_commit_info():
    return {}
