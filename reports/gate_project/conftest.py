import platform

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_machine_info() -> dict[str, object]:
    """The usual one takes over a second, and every run here is on the same machine."""
    return {"cpu": {"brand_raw": platform.machine()}}
