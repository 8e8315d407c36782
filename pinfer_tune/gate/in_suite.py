"""The pytest plugin that the gate puts into a revision's environment.

It imports nothing of ours, since that revision may be of pinfer-tune itself.
"""

import json
import os
import sys
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any

import pytest


@cache
def _orders() -> Any:
    return json.loads(Path(os.environ["PINFER_TUNE_GATE_ORDERS"]).read_text())


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    """Benchmarks run one at a time, whatever the project asks of pytest-xdist."""
    if hasattr(config.option, "numprocesses"):
        config.option.numprocesses, config.option.dist = 0, "no"
    config.option.pinfer_timings_only = _orders()["only"] is not None
    status = yield
    return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if (only := _orders()["only"]) is not None:
        items[:] = [item for item in items if item.nodeid in only]


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_machine_info() -> dict[str, object]:
    """The usual one takes a second."""
    return {}


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_commit_info() -> dict[str, object]:
    return {}


def _strays(project: Path) -> list[str]:
    """Modules of the project that came from elsewhere. Both sides would be timing that copy."""
    places = [place for place in (project, project / "src") if place.is_dir()]
    sources = [path for place in places for path in (*place.glob("*.py"), *place.glob("*/*.py"))]
    names = {path.stem for path in sources if path.parent in places}
    names |= {path.parent.name for path in sources if path.stem == "__init__"}
    names -= {*sys.stdlib_module_names, "__main__"}
    own = f"{Path(sys.prefix).parent}{os.sep}"
    checkout, found = f"{_orders()['checkout']}{os.sep}", []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and not file.startswith(own):  # noqa: PTH117
            installed = "-packages" in file or file.startswith(sys.base_prefix + os.sep)
            if name.partition(".")[0] in names or (file.startswith(checkout) and not installed):
                found.append(file)
    return found


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_json(config: pytest.Config, benchmarks: list[Any]) -> object:
    """Without the samples, which can run to megabytes."""
    return {
        "benchmarks": [one.as_dict(include_data=False) for one in benchmarks if one],
        "strays": _strays(config.invocation_params.dir),
    }
