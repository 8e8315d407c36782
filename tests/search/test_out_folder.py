"""`run` replaces only what the same job wrote, and loses no result of its own."""

import contextlib
import io
import json
import shutil
import signal
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from support import make_checkpoint, started, wait_until

from pinfer_tune import InputError, RunError
from pinfer_tune.cli.main import cli as command
from pinfer_tune.engine.profile import Profile
from pinfer_tune.system.memo import file_digest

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


def run(*args):
    """In this process, which spares each run a second of imports. Gives the config it wrote."""
    handler, printed = signal.getsignal(signal.SIGTERM), io.TextIOWrapper(io.BytesIO(), "utf-8")
    try:
        with contextlib.redirect_stdout(printed):
            command.main(["run", *map(str, args), "--json"], standalone_mode=False)
    finally:
        signal.signal(signal.SIGTERM, handler)
    printed.seek(0)
    return json.load(printed)


def refusal(*args):
    with pytest.raises(InputError) as raised:
        run(*args)
    return str(raised.value)


def contents(folder):
    files = (path for path in folder.iterdir() if path.is_file())
    return {path.name: path.read_bytes() for path in files if path.name not in ("study.db", RECORD)}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model of this module's own, since tests move it and replace its weights."""
    folder = tmp_path_factory.mktemp("first")
    return folder, run(make_checkpoint(folder / "model"), *SETUP, "--out", folder / "tuned")


@pytest.fixture
def model(first):
    return first[0] / "model"


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first[0] / "tuned", tmp_path / "tuned")


@pytest.fixture
def toy(tmp_path):
    """The arguments of a search on another runtime."""
    (tmp_path / "toy.toml").write_text(PROGRAM)
    (tmp_path / "hook").touch()
    return ("--runtime", "toy.toml", "--set", "width=1")


@pytest.mark.parametrize("name", [*REPORTS, "tuned.json", RECORD])
def test_a_users_own_file_is_refused_before_any_work(model, tmp_path, name):
    (out := tmp_path / "tuned").mkdir()
    (out / name).write_text('{"mine": 1}')
    message = refusal(model, *SETUP, "--store-dir", "stores")
    assert f"tuned/{name}" in message
    assert "move it away, or give another --out" in message
    assert [(p.name, p.read_text()) for p in out.iterdir()] == [(name, '{"mine": 1}')]
    assert not (tmp_path / "stores").exists()


def test_a_users_own_database_gets_no_tables(model, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "study.db")) as database, database:
        database.execute("create table studies (patient text)")
    before = (tmp_path / "study.db").read_bytes()
    assert "study.db is a database that" in refusal(model, *SETUP, "--out", tmp_path)
    assert (tmp_path / "study.db").read_bytes() == before


def test_an_edited_report_is_the_users(model, out):
    with (out / "report.md").open("a") as file:
        file.write("My notes.\n")
    before = contents(out)
    assert "report.md was edited" in refusal(model, *SETUP, "--out", out)
    assert contents(out) == before


def test_another_models_or_runtimes_config_is_refused(model, out, toy, tmp_path):
    before, other = contents(out), make_checkpoint(tmp_path / "other", seed=1)
    for job in ((other, *SETUP), (model, *toy)):
        assert f"holds the config of {model};" in refusal(*job)
    assert contents(out) == before


def test_a_moved_model_resumes_its_own_study(first, model, out, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    config = run(moved, *SETUP, "--out", out)
    assert config["search"]["study"] == first[1]["search"]["study"]
    assert not list(out.glob("earlier-*"))


def test_replaced_weights_are_tuned_again_and_the_old_result_is_kept(first, model, out, capsys):
    before = contents(out)
    make_checkpoint(model, seed=2)
    try:
        config = run(model, *SETUP, "--out", out)
    finally:
        make_checkpoint(model)
    assert config["store"]["weights"] != first[1]["store"]["weights"]
    assert contents(out / "earlier-1") == before
    assert f"kept in {out / 'earlier-1'}" in capsys.readouterr().err
    assert [path.name for path in out.glob("profile-*")] == [config["profile"]]


def test_a_kept_result_of_the_first_release_no_longer_holds_its_text(first, model, out):
    with np.load(out / first[1]["profile"]) as profile:
        public, private = profile["evaluation"].tolist(), dict(profile, evaluation=[1, 2, 3])
    np.savez(draft := out / "draft.npz", **private)
    name = draft.rename(out / f"profile-{file_digest(draft)[:16]}.npz").name
    (out / "tuned.json").write_text(json.dumps(first[1] | {"schema_version": 1, "profile": name}))
    run(model, *SETUP, "--out", out)
    kept = Profile(out / "earlier-1" / name)
    assert (kept.evaluation(), (out / name).exists()) == (public, False)
    np.testing.assert_array_equal(np.load(kept.path)["counts"], private["counts"])


def test_each_budgets_confirmed_config_is_kept_and_so_are_edits(toy, tmp_path):
    out = tmp_path / "tuned"
    assert run("m", *toy)["search"]["confirmed"]
    before = contents(out)
    config = run("m", *toy, "--memory", "1GiB")
    (out / "tuned.json").write_text(json.dumps(config | {"notes": ["Mine."]}))
    edited = contents(out)
    run("m", *toy, "--memory", "1GiB")
    assert [contents(folder) for folder in sorted(out.glob("earlier-*"))] == [before, edited]
    assert "holds the config of m with toy" in refusal("n", *toy)


def test_a_folder_of_the_first_release_is_run_again_and_its_files_are_kept(toy, tmp_path):
    """That release kept no record, so it cannot be known whether a report was edited."""
    out = shutil.copytree(FORMATS / "1/out_folder", tmp_path / "tuned")
    before = contents(out)
    run("m", *toy)
    assert contents(out / "earlier-1") == before
    assert contents(out).keys() == before.keys()
    assert contents(out)["tuned.json"] != before["tuned.json"]


def test_a_report_that_appears_during_the_search_stays(toy, tmp_path, capsys):
    out = tmp_path / "tuned"
    out.mkdir()
    (tmp_path / "hook").write_text("printf Mine. > tuned/report.md")
    config = run("m", *toy)
    assert (out / "report.md").read_text() == "Mine."
    assert json.loads((out / "tuned.json").read_text()) == config
    assert "Tuned: m with toy" in (out / "result-1/report.md").read_text()
    assert "tuned/result-1" in capsys.readouterr().err


def test_a_config_that_appears_during_the_search_stays_and_so_does_the_result(first, toy, tmp_path):
    (out := tmp_path / "tuned").mkdir()
    (tmp_path / "hook").write_text(f"cp '{first[0]}/tuned/tuned.json' tuned")
    with pytest.raises(RunError, match="the result is in tuned/result-1"):
        run("m", *toy)
    assert json.loads((out / "tuned.json").read_text()) == first[1]
    assert json.loads((out / "result-1/tuned.json").read_text())["search"]["confirmed"]


def test_ctrl_c_replaces_no_file_of_the_users(toy, tmp_path):
    out = tmp_path / "tuned"
    (tmp_path / "hook").write_text(
        "if [ -e tuned/study.db ]; then printf Mine. > tuned/trials.csv; touch ready; sleep 60; fi"
    )
    process = started("run", "m", *toy)
    wait_until((tmp_path / "ready").exists)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (process.returncode, (out / "trials.csv").read_text()) == (130, "Mine.")
    assert json.loads((out / "tuned.json").read_text())["search"]["interrupted"]
