"""The table of knobs, against the manual and against what reads the table."""

import re
from pathlib import Path

import pytest
from support import make_params

from pinfer_tune.engine.knobs import KNOBS, Params, parse_value
from pinfer_tune.report.wording import knob_rows

DOCS = Path(__file__).parents[2] / "docs"


def reference_row(name):
    knob, schema = KNOBS[name], Params.model_json_schema()["properties"][name]
    limits = schema.get("items", schema)
    allowed = ", ".join(limits.get("enum", ()))
    if "minimum" in limits:
        most = f"to {limits['maximum']:g}" if "maximum" in limits else "or more"
        allowed = f"{limits['minimum']:g} {most}"
    field = Params.model_fields[name]
    default = "fitted" if field.is_required() else "none"
    if not field.is_required() and field.default not in ((), ""):
        default = knob.format(field.default) if field.default else str(field.default)
    return [
        f"`{name}`",
        knob.unit,
        allowed,
        default.lower().replace("kib", "KiB"),
        knob.group,
        "yes" if knob.live else "no",
    ]


def test_the_manuals_reference_is_the_table():
    section = (DOCS / "knobs.md").read_text().partition("## Reference")[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| `")]
    assert [[cell.strip() for cell in row] for row in rows] == list(map(reference_row, KNOBS))


def test_the_manual_says_what_each_knob_changes():
    text = (DOCS / "knobs.md").read_text().partition("## Reference")[0]
    text += (DOCS / "accelerators.md").read_text()
    assert set(KNOBS) <= set(re.findall(r"`(\w+)`", text))


@pytest.mark.parametrize(
    ("name", "text", "shown"),
    [
        ("cache_size", "3m", "3 MiB"),
        ("prefetch_quota", "0", "no limit"),
        ("sparsity", "0,5", "0.5"),
        ("sparsity", "0.1, 0.5", "0.1 to 0.5"),
        ("cpu_layers", "0,-1", "0, -1"),
    ],
)
def test_a_value_is_read_and_shown_by_its_unit(name, text, shown):
    assert KNOBS[name].format(parse_value(name, text)) == shown


def test_a_knob_is_shown_only_where_it_matters():
    pinned = knob_rows(make_params())
    streamed = knob_rows(
        make_params(hot_neuron_threshold=0.5, accelerator="card", cache_policy="lru")
    )
    assert (pinned["io_depth"], streamed["io_depth"]) == ("-", "8")
    assert streamed["cache_window_size"] == "-"  # LRU has no window
    assert ("split" in pinned, streamed["split"]) == (False, "0.5")
