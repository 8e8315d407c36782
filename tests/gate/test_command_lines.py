"""`cmd:` lines as operands, and what the command line refuses."""

import json
import os
import sys

import pytest
from support import COMMAND, cli, is_running, refusal, started, wait_until

from pinfer_tune import InputError, compare
from pinfer_tune.system.quoting import shell_line


def test_a_commands_wall_time_is_compared():
    found = compare("cmd:true", "cmd:sleep 0.3", time_s=120)
    assert found.verdict == "regression"
    assert found.checks[0].candidate >= 0.3


def test_metrics_are_read_as_keys_or_patterns_in_either_direction():
    line = """cmd:echo '{{"run": {{"speed": {}}}}}'; echo took {} ms >&2"""
    metrics = ["higher:run.speed", r"lower:took (\d+) ms"]
    found = compare(line.format(100, 100), line.format(80, 80), metrics=metrics)
    assert [(check.verdict, round(check.change, 3)) for check in found.checks] == [
        ("regression", 0.25),
        ("improved", -0.2),
    ]


def test_a_command_gets_the_users_environment_and_may_be_pinfer_tune(llama, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/mine")
    bench = shell_line([*COMMAND, "bench", str(llama), "--tokens", "2", "--json"])
    line = f'cmd:test "$PYTHONPATH" = /mine && {bench}'
    (check,) = compare(line, line, metrics=["higher:tokens"], time_s=0.1).checks
    assert (check.baseline, check.candidate) == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["cmd:true", "cmd:echo oops >&2; exit 3"],
            "candidate: its command failed (exit status 3)",
        ),
        (["cmd:echo 1", "cmd:true", "--metric", "lower:(1)"], "candidate: its output has nothing"),
        (["cmd:echo 0", "cmd:echo 1", "--metric", "lower:(.)"], "a ratio needs more than 0"),
        (["cmd:true", "cmd:true", "--metric", "speed"], "which way is better"),
        (["cmd:true", "git:HEAD"], "a command and the candidate a git revision"),
        (["cmd:true", "cmd: "], "nothing after its colon"),
        (["before/0.json", "before/1.json", "before/2.json"], "put quotes around"),
        (["main", "HEAD"], "write a revision as git:REF"),
        (["cmd:true", "cmd:true", "--threshold", "5"], "write it like 5%"),
        (["cmd:true", "cmd:true", "--threshold", "x=-1%"], "must be 0 or more"),
        (["cmd:true", "cmd:true", "--junit", "."], "not a regular file"),
    ],
)
def test_what_cannot_be_compared_says_why(arguments, words):
    assert words in refusal("gate", *arguments)


def test_a_command_prints_plain_numbers_and_keeps_its_encoding(monkeypatch):
    """The script stands for a program that follows POSIX's order of these variables."""
    numeric, encoding = (f"${{LC_ALL:-${{{name}:-$LANG}}}}" for name in ("LC_NUMERIC", "LC_CTYPE"))
    line = f'cmd:echo "{numeric} {encoding}" | grep -x "C $WANTED"'
    monkeypatch.setenv("PYTHONCOERCECLOCALE", "0")  # these locales need not be installed
    for variable in ("LANG", "LC_NUMERIC", "LC_ALL"):
        for name in ("LC_ALL", "LC_NUMERIC", "LC_CTYPE"):
            monkeypatch.setenv(name, "")
        monkeypatch.setenv("LANG", "en_GB.UTF-8")
        monkeypatch.setenv(variable, "de_DE.ISO-8859-1")
        monkeypatch.setenv("WANTED", os.environ["LC_ALL"] or os.environ["LANG"])
        assert compare(line, line, time_s=0.001).checks[0].pairs == 1


def test_a_command_that_prints_commas_regardless_is_read_whole():
    lines = "cmd:echo 20,10 tok/s", "cmd:echo 10,90 tok/s"
    (check,) = compare(*lines, metrics="higher:([0-9.]+) tok/s").checks
    assert (check.verdict, check.baseline, check.candidate) == ("regression", 20.1, 10.9)


def test_a_commands_secrets_are_in_no_output(tmp_path):
    files = tmp_path / "gate.xml", tmp_path / "gate.md"
    line = "cmd:SOME_NAME=hunter-one true --api-key hunter-two"
    outputs = "--junit", files[0], "--markdown", files[1], "--json"
    result = cli("gate", line, line, "--time", "0.001", *outputs)
    assert json.loads(result.stdout)["baseline"] == "cmd:SOME_NAME=*** true --api-key ***"
    assert "hunter" not in result.stdout + result.stderr + "".join(f.read_text() for f in files)


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("cmd:KEY=hunter-one sh -c 'echo $KEY; echo error $KEY; exit 1'", []),
        ("cmd:KEY=hunter-one sh -c 'echo at $KEY'", [r"lower:at (\S+)"]),
        ("KEY=hunter-one program", []),
    ],
)
def test_nor_are_they_in_an_error(line, metrics, capfd):
    with pytest.raises(InputError, match=r"\*\*\*") as error:
        compare(line, line, metrics=metrics, progress=True)
    assert "hunter" not in str(error.value) + "".join(capfd.readouterr())


def test_a_pair_that_was_suspended_runs_again(tmp_path):
    pause = f"mkdir {tmp_path}/once && kill -STOP $PPID && sleep 1.5; kill -CONT $PPID"
    (check,) = compare("cmd:true", f"cmd:{pause}", time_s=0.001).checks
    assert check.candidate < 1.5


def test_the_api_refuses_no_time():
    with pytest.raises(InputError, match="time must be more than 0"):
        compare("cmd:true", "cmd:true", time_s=0)


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--strict"], 3)])
def test_only_strict_fails_what_is_inconclusive(options, code):
    result = cli("gate", "cmd:sleep 0.1", "cmd:true", "--time", "0.1", *options, check=False)
    assert result.returncode == code
    assert "Verdict: inconclusive" in result.stdout
    assert ("Warning" in result.stderr) == (code == 0)


def test_killing_the_gate_ends_its_command(tmp_path):
    script = "import os, time; open('pid', 'w').write(f'{os.getpid()} '); time.sleep(600)"
    line = f"cmd:{shell_line([sys.executable, '-c', script])}"
    with started("gate", line, line, cwd=tmp_path) as gate:
        pid = int(
            wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        )
        gate.kill()
    wait_until(lambda: not is_running(pid), 30)
