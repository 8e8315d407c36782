"""A report's results: a JSON file, and beside it the page that is made from that."""

import json
from collections.abc import Callable
from pathlib import Path

from tables import Run

from pinfer_tune.system.atomic import atomic_file


def add_result(
    path: Path, group: str, name: str, result: Run, render: Callable[[Run], str]
) -> None:
    """It replaces any earlier result of that group and name."""
    results = json.loads(path.read_text()) if path.exists() else {}
    results.setdefault(group, {})[name] = result
    for file, text in ((path, json.dumps(results)), (path.with_suffix(".md"), render(results))):
        with atomic_file(file) as opened:
            opened.write(f"{text}\n".encode())
