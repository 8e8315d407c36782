"""Shared studies, on a PostgreSQL server that these tests start on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
from support import cli, cli_json, finished, need, refusal, started, stored_trials, wait_until

PASSWORD = "tiger@lily/42"
SECRETS = ("tiger", "lily")


@pytest.fixture(scope="module")
def port():
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=0
    )
    need(initdb, "needs PostgreSQL's server")
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to be root
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        number = probe.getsockname()[1]
        probe.close()
        Path(folder, "password").write_text(PASSWORD)
        for path in (folder, f"{folder}/password") if user else ():
            shutil.chown(path, user)

        def call(program, *args):
            command = [Path(initdb).with_name(program), "-D", "data", *args]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "-U", "tuner", "--pwfile=password", "-A", "scram-sha-256", "--no-sync")
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {number} -k '' -F")
        try:
            yield number
        finally:
            call("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(scope="module")
def url(port):
    return f"postgresql://tuner:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"


def assert_secret(*texts):
    assert not [text for text in texts if any(secret in text for secret in SECRETS)]


def test_two_workers_share_a_study_and_a_kill_loses_one_trial(streaming, url, tmp_path):
    def studies():
        return stored_trials(url.replace("postgresql", "postgresql+psycopg"))

    def a_trial_of_the_first():
        running = [t for study in studies() for t in study if t.state.name == "RUNNING"]
        return running and len(finished(studies()[0])) >= 4 and psutil.Process(first.pid).children()

    assert cli_json("report", "--storage", url)["best"] == []
    args = ("run", *streaming, "--storage", url, "--trials", 7)
    first, second = (started(*args, "--out", tmp_path / name) for name in "ab")
    wait_until(a_trial_of_the_first)
    first.kill()
    before, outputs = finished(studies()[0]), [*first.communicate(), *second.communicate()]
    assert second.returncode == 0, outputs

    (trials,) = studies()
    assert finished(trials).items() >= before.items()
    assert len({str(t.user_attrs["knobs"]) for t in trials if t.number in finished(trials)}) == 7
    assert [t.state.name for t in trials if t.number not in finished(trials)] in ([], ["FAIL"])
    assert all("Searching" in output for output in outputs[1::2])
    assert not list(tmp_path.glob("*/study.db"))

    other = os.environ | {"PINFER_TUNE_ISA": "portable"}
    cli(*args, "--time", 0.1, "--out", tmp_path / "c", env=other)
    best = cli_json("report", "--storage", url)["best"]
    assert sorted((one["device"]["isa"] == "portable", one["trials"]) for one in best) == [
        (False, 7),
        (True, 0),
    ]
    assert cli_json("report", tmp_path / "b")["best"][0]["params"] in [
        one["params"] for one in best
    ]
    files = [path.read_text("latin-1") for path in tmp_path.glob("*/*") if path.suffix != ".npz"]
    assert_secret(*outputs, *files, str(best), cli("report", "--storage", url).stdout)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--storage", "postgresql://tuner:tiger@127.0.0.1:{}/postgres"], "authentication failed"),
        (["--storage", "postgres://tuner@127.0.0.1:{}/postgres?password=tiger"], "authentication"),
        (["--storage", "postgresql://tuner:tiger%40lily%2F42@127.0.0.1:{}/none"], "does not exist"),
        (["--storage", "postgresql://tuner:tiger@lily/42@127.0.0.1:{}/postgres"], "%40"),
        (["--storage", "postgresql://tuner:tiger@127.0.0.1:x{}/postgres"], "not a URL"),
        (["--storage", "postgresql:/tuner:tiger@127.0.0.1:{}/postgres"], "not a URL"),
        (["--storage", "postgresql://tuner:lily@127.0.0.1?tiger@127.0.0.1:{}/postgres"], "%40"),
        (["--text", "postgresql://tuner@site:tiger@127.0.0.1:{}/postgres"], "site:***@"),
        (["--storag=postgresql://tuner:tiger@127.0.0.1:{}/postgres"], "--storage"),
        (["--seed", "postgresql://tuner:tiger@127.0.0.1:{}/postgres"], "tuner:***@"),
        (["postgresql://tuner:tiger@127.0.0.1:{}/postgres"], "tuner:***@"),
    ],
)
def test_no_message_holds_the_password(port, llama, tmp_path, args, cause):
    message = refusal("run", llama, *(arg.format(port) for arg in args), cwd=tmp_path)
    assert cause in message
    assert_secret(message)
