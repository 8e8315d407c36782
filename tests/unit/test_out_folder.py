"""`run` replaces only what the same job wrote, and loses no result of its own."""

import contextlib
import json
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
from support import cli, cli_json, make_checkpoint, refusal, started, wait_until

REPORTS = ("report.html", "report.md", "trials.csv")
RECORD = "pinfer-tune-files.json"
FORMATS = Path(__file__).parents[1] / "formats"
SETUP = ("--max-kl", 0, "--context", 128, "--memory", "1GiB", "--time", 0.1)

# Each run of it first does what the file `hook` says.
PROGRAM = """
name = "toy"
command = ["sh", "-c", ". ./hook; echo 10 tok/s", "{model}", "{width}"]
speed = {pattern = '(\\S+) tok/s'}

[knobs]
width = {default = 1, values = [1, 2]}
"""


def contents(folder):
    files = (path for path in folder.iterdir() if path.is_file())
    return {path.name: path.read_bytes() for path in files if path.name not in ("study.db", RECORD)}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model of this module's own, since tests move it and replace its weights."""
    folder = tmp_path_factory.mktemp("first")
    cli("run", make_checkpoint(folder / "model"), *SETUP, cwd=folder)
    config = json.loads((folder / "tuned/tuned.json").read_text())
    return folder, config


@pytest.fixture
def model(first):
    return first[0] / "model"


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first[0] / "tuned", tmp_path / "tuned")


@pytest.fixture
def toy(tmp_path):
    """The arguments of a search on another runtime, to be run in tmp_path."""
    (tmp_path / "toy.toml").write_text(PROGRAM)
    (tmp_path / "hook").touch()
    return ("--runtime", "toy.toml", "--set", "width=1")


@pytest.mark.parametrize("name", [*REPORTS, "tuned.json", RECORD])
def test_a_users_own_file_is_refused_before_any_work(model, tmp_path, name):
    (out := tmp_path / "tuned").mkdir()
    (out / name).write_text('{"mine": 1}')
    message = refusal("run", model, *SETUP, "--store-dir", "stores", cwd=tmp_path)
    assert f"tuned/{name}" in message
    assert "move it away, or give another --out" in message
    assert [(p.name, p.read_text()) for p in out.iterdir()] == [(name, '{"mine": 1}')]
    assert not (tmp_path / "stores").exists()


def test_a_users_own_database_gets_no_tables(model, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "study.db")) as database, database:
        database.execute("create table studies (patient text)")
    before = (tmp_path / "study.db").read_bytes()
    assert "study.db is a database that" in refusal("run", model, *SETUP, "--out", tmp_path)
    assert (tmp_path / "study.db").read_bytes() == before


def test_an_edited_report_is_the_users(model, out):
    with (out / "report.md").open("a") as file:
        file.write("My notes.\n")
    before = contents(out)
    assert "report.md was edited" in refusal("run", model, *SETUP, "--out", out)
    assert contents(out) == before


def test_another_models_or_runtimes_config_is_refused(model, out, toy, tmp_path):
    before, other = contents(out), make_checkpoint(tmp_path / "other", seed=1)
    for job in ((other, *SETUP), (model, *toy)):
        assert f"holds the config of {model};" in refusal("run", *job, cwd=tmp_path)
    assert contents(out) == before


def test_a_moved_model_resumes_its_own_study(first, model, out, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    config = cli_json("run", moved, *SETUP, "--out", out)
    assert config["search"]["study"] == first[1]["search"]["study"]
    assert not list(out.glob("earlier-*"))


def test_replaced_weights_are_tuned_again_and_the_old_result_is_kept(first, model, out):
    before = contents(out)
    make_checkpoint(model, seed=2)
    try:
        result = cli("run", model, *SETUP, "--out", out, "--json")
    finally:
        make_checkpoint(model)
    config = json.loads(result.stdout)
    assert config["store"]["weights"] != first[1]["store"]["weights"]
    assert contents(out / "earlier-1") == before
    assert f"kept in {out / 'earlier-1'}" in result.stderr
    assert [path.name for path in out.glob("profile-*")] == [config["profile"]]


def test_each_budgets_confirmed_config_is_kept_and_so_are_edits(toy, tmp_path):
    out = tmp_path / "tuned"
    assert cli_json("run", "m", *toy, cwd=tmp_path)["search"]["confirmed"]
    before = contents(out)
    config = cli_json("run", "m", *toy, "--memory", "1GiB", cwd=tmp_path)
    (out / "tuned.json").write_text(json.dumps(config | {"notes": ["Mine."]}))
    edited = contents(out)
    cli("run", "m", *toy, "--memory", "1GiB", cwd=tmp_path)
    assert [contents(folder) for folder in sorted(out.glob("earlier-*"))] == [before, edited]
    assert "holds the config of m with toy" in refusal("run", "n", *toy, cwd=tmp_path)


def test_a_folder_of_the_first_release_is_run_again_and_its_files_are_kept(toy, tmp_path):
    """That release kept no record, so it cannot be known whether a report was edited."""
    out = shutil.copytree(FORMATS / "1/out_folder", tmp_path / "tuned")
    before = contents(out)
    cli("run", "m", *toy, cwd=tmp_path)
    assert contents(out / "earlier-1") == before
    assert contents(out).keys() == before.keys()
    assert contents(out)["tuned.json"] != before["tuned.json"]


def test_a_report_that_appears_during_the_search_stays(toy, tmp_path):
    out = tmp_path / "tuned"
    out.mkdir()
    (tmp_path / "hook").write_text("printf Mine. > tuned/report.md")
    result = cli("run", "m", *toy, "--json", cwd=tmp_path)
    assert (out / "report.md").read_text() == "Mine."
    assert json.loads((out / "tuned.json").read_text()) == json.loads(result.stdout)
    assert "Tuned: m with toy" in (out / "result-1/report.md").read_text()
    assert "tuned/result-1" in result.stderr


def test_a_config_that_appears_during_the_search_stays_and_so_does_the_result(first, toy, tmp_path):
    (out := tmp_path / "tuned").mkdir()
    (tmp_path / "hook").write_text(f"cp '{first[0]}/tuned/tuned.json' tuned")
    result = cli("run", "m", *toy, cwd=tmp_path, check=False)
    assert (result.returncode, "the result is in tuned/result-1" in result.stderr) == (1, True)
    assert json.loads((out / "tuned.json").read_text()) == first[1]
    assert json.loads((out / "result-1/tuned.json").read_text())["search"]["confirmed"]


def test_ctrl_c_replaces_no_file_of_the_users(toy, tmp_path):
    out = tmp_path / "tuned"
    (tmp_path / "hook").write_text(
        "if [ -e tuned/study.db ]; then printf Mine. > tuned/trials.csv; touch ready; sleep 60; fi"
    )
    process = started("run", "m", *toy, cwd=tmp_path)
    wait_until((tmp_path / "ready").exists)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (process.returncode, (out / "trials.csv").read_text()) == (130, "Mine.")
    assert json.loads((out / "tuned.json").read_text())["search"]["interrupted"]
