"""The report of a model and a device whose names try to be markup and formulas."""

import csv
import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from support import cli, cli_json, install_plugin, need, refusal, wait_until

from pinfer_tune.measure.device import this_device

MODEL = "<img src=x onerror=alert(1)> | *a* _b_ [c](d) `e` &amp; 模型"
DEVICE = '=HYPERLINK("x") <b>\ufffd'
RENAMING = f"""
from pinfer_tune.measure import device
device._cpu_name = lambda: {DEVICE!r}
"""
SECTIONS = [
    "Where memory goes",
    "Where a token's time goes",
    "The config",
    "Each knob's effect",
    "The trials",
]
IF_ANY = ("Speed against memory", "Hot and cold")  # by what the trials were


@pytest.fixture(scope="module")
def run(streaming, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    model = shutil.copytree(streaming[0], root / MODEL)
    env = install_plugin(root, "renaming", RENAMING)
    printed = cli(
        "run", model, *streaming[1:], "--trials", 4, "--time", "3m", cwd=root, env=env
    ).stdout
    return root / "tuned", printed


def test_the_page_loads_offline_and_opens_with_the_speeds_the_advice_and_the_command(run):
    need(chromium := shutil.which("chromium"), "needs Chromium")
    out, printed = run
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, events = browser.new_context(offline=True).new_page(), []
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(kind, lambda event, kind=kind: events.append(kind))
        page.goto((out / "report.html").as_uri())
        assert events == ["request"]  # the page itself
        _, terms, _, _, command = page.locator("header > *").all_inner_texts()[:5]
        assert page.locator("dt").all_inner_texts() == [
            "First token",
            "Speed",
            "Loss against your file",
            "The bottleneck",
            "What would help most",
            "What tuning gained",
        ]
        assert f"\n{page.locator('dd').last.inner_text()}\n" in printed
        assert printed.endswith(f"Serve it with: {command}\n")
        assert MODEL in terms
        assert DEVICE in terms
        assert page.locator("img, h1 *, p *, script").count() == 0
        assert [
            one for one in page.locator("h2").all_inner_texts() if one not in IF_ANY
        ] == SECTIONS
        assert page.locator("section:has(svg)").count() == page.locator("h2").count() - 2
        assert page.locator("section:last-child tbody tr").count() == 4
        assert not re.search(r"\b(nan|inf|None(?!</b>))\b", page.content())
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_names_stay_text_in_markdown(run):
    tokens = MarkdownIt().enable("table").parse((run[0] / "report.md").read_text())
    parts = [child for token in tokens for child in token.children or ()]
    assert {part.type for part in parts} == {"text"}
    assert any(MODEL in part.content and DEVICE in part.content for part in parts)
    assert sum(token.type == "table_open" for token in tokens) >= len(SECTIONS)


def test_names_stay_text_in_a_spreadsheet(run):
    with (run[0] / "trials.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4
    assert {(row["device"], Path(row["model"]).name) for row in rows} == {(f"'{DEVICE}", MODEL)}


def test_a_device_name_that_is_not_utf_8(monkeypatch):
    monkeypatch.setattr(
        Path, "read_text", lambda _, **how: b"model name : Caf\xe9 1\n".decode(**how)
    )
    monkeypatch.setattr("pinfer_tune.measure.device.usable_cores", lambda: 1)
    assert this_device().cpu == "Caf\ufffd 1"


def test_report_lists_the_tuned_config(run, tmp_path):
    (best,) = cli_json("report", cwd=run[0].parent)["best"]
    config = json.loads((run[0] / "tuned.json").read_text())
    assert (best["params"], best["speedup"]) == (config["params"], config["speedup"])
    assert DEVICE in cli("report", run[0]).stdout
    assert "no folder that `run` wrote" in refusal("report", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_optuna_dashboard_opens_the_study(run):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("optuna-dashboard"), f"sqlite:///{run[0]}/study.db"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetched():
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/api/studies/1") as answer:
            return json.load(answer)

    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            assert len(wait_until(fetched, 60)["trials"]) == 4
        finally:
            server.kill()
