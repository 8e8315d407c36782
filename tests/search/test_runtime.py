"""`run --runtime FILE.toml`, on a made-up program that prints whatever speed its knobs give."""

# ruff: noqa: F811 (tests name the imported fixture as an argument)

import csv
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from in_this_process import refused  # noqa: F401 (a fixture)
from support import cli, cli_json, is_running, refusal, started, wait_until

from pinfer_tune.deploy.texts import Texts
from pinfer_tune.measure.device import memory_limit
from pinfer_tune.measure.reading import Reading
from pinfer_tune.results.launch import Launch
from pinfer_tune.system.errors import (
    HangError,
    InputError,
    OutOfMemoryError,
    RunError,
    WrongAnswerError,
)
from pinfer_tune.system.units import MIB
from pinfer_tune.targets.external.constraints import Constraint
from pinfer_tune.targets.external.described import DescribedProgram
from pinfer_tune.targets.external.description import read_description
from pinfer_tune.targets.external.knobs import Knob
from pinfer_tune.targets.external.program import Job
from pinfer_tune.targets.external.watching import Bounds, run_to_end

DOCS = Path(__file__).parents[2] / "docs"
ODD = "a b 'c' \"d\" $HOME #e; 模型 {f}"

PROGRAM = """
import json, os, random, sys
from pathlib import Path
model, width, *flags = sys.argv[1:]
skip = float(os.environ.get("SKIP", 0))
with Path(__file__).with_name("calls").open("a") as calls:
    print(json.dumps([model, int(width), flags, os.environ.get("SKIP")]), file=calls)
if width == "1":
    sys.exit("error: too narrow")
print(f"loss {10 + skip}")
speed = int(width) * (1 + skip) * random.uniform(0.99, 1.01)
print(f"took {1000 / speed} ms a token", file=sys.stderr)
"""
DESCRIPTION = """
command = [PYTHON, "-S", "{folder}/toy.py", "{model}", "{width}", ["--mode", "{mode}"]]
constraints = ["width != 5"]
environment = {SKIP = "{skip}"}
speed = {pattern = 'took (\\S+) ms', unit = "ms/token"}

[knobs]
width = {default = 2, low = 1, high = 5}
mode = {values = ["x", "y"], search = false}
skip = {values = [0.1, 2.0], lossy = true}

[limits.loss]
command = [PYTHON, "-S", "{folder}/toy.py", "{model}", "9"]
pattern = 'loss (\\S+)'
max_ratio = 1.05
""".replace("PYTHON", json.dumps(sys.executable))


def describe(folder, text=DESCRIPTION, program=PROGRAM):
    folder.mkdir(exist_ok=True)
    (folder / "toy.py").write_text(program)
    (folder / "toy.toml").write_text(text)
    return folder / "toy.toml"


def calls(file):
    return [json.loads(line) for line in file.with_name("calls").read_text().splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    file = describe(tmp_path_factory.mktemp("runtime") / ODD)
    out = file.with_name("out")
    arguments = ["run", ODD, "--runtime", file, "--trials", 8, "--time", "10m", "--out", out]
    return file, out, cli_json(*arguments), arguments


def test_it_finds_the_fastest_config_inside_the_constraints_and_limits(run):
    file, _, tuned, _ = run
    assert tuned["params"] == {"width": 4, "mode": "", "skip": 0.1}
    assert tuned["speedup"]["ratio"] == pytest.approx(2.2, rel=0.02)
    assert (tuned["measured"]["figures"], tuned["default"]["figures"]) == (
        {"loss": 10.1},
        {"loss": 10},
    )
    assert {width for _, width, _, _ in calls(file)} == {1, 2, 3, 4, 9}
    checked = [skip for _, width, _, skip in calls(file) if width == 9]
    assert sorted(map(str, checked)) == ["0.1", "2.0", "None"]
    jsonschema.validate(tuned, json.loads((DOCS / "tuned-runtime.schema.json").read_text()))


def test_arguments_arrive_whole_and_the_printed_command_runs(run):
    file, out, tuned, _ = run
    assert {(model, *flags) for model, _, flags, _ in calls(file)} == {(ODD,)}
    command = refusal("generate", out, "hi").partition("launch it with: ")[2]
    assert shlex.split(command)[:2] == ["env", "SKIP=0.1"]
    subprocess.run(["bash", "-c", command], check=True, capture_output=True)
    assert calls(file)[-1] == [ODD, 4, [], "0.1"]
    assert "tuned for toy" in refusal("export", out, "--to", "json")
    assert "tuned for toy" in refusal("export", out, "--to", "llama.cpp")
    assert tuned["runtime"]["memory"] == "observed"


def test_faults_are_outcomes_in_the_report(run):
    _, out, tuned, _ = run
    with (out / "trials.csv").open(encoding="utf-8-sig") as file:
        details = {row["outcome"]: row["detail"] for row in csv.DictReader(file)}
    assert details["crash"].endswith("failed (exit status 1): error: too narrow")
    assert details["wrong_answer"] == "its loss is 12, over 1.05 times the default's 10"
    assert "Speed-up over the default: 2." in (out / "report.html").read_text()
    (best,) = cli_json("report", out)["best"]
    assert (best["runtime"], best["params"]) == ("toy", tuned["params"])
    assert "width=4, mode=unset" in cli("report", out).stdout


def test_the_same_command_resumes_unless_the_program_changed(run):
    file, _, tuned, arguments = run
    assert f"has {tuned['search']['trials']} finished trials" in cli(*arguments).stderr
    describe(file.parent, program=PROGRAM + "\n")
    assert "Resuming" not in cli(*arguments, "--time", "2s").stderr


def test_a_dry_run_shows_the_space_that_the_options_leave(tmp_path):
    file = describe(tmp_path)
    options = ["--set", "width=3..9", "--set", "MODE=y", "--max-kl", 0, "--dry-run"]
    found = cli_json("run", "m", "--runtime", file, *options)
    assert {name: knob["searched"] for name, knob in found["knobs"].items()} == {
        "width": [3, 4, 5, 9],
        "mode": ["y"],
        "skip": [],
    }
    assert found["launch"]["command"][-4:] == ["m", "3", "--mode", "y"]
    assert not file.with_name("calls").exists()


def test_a_default_over_the_budget_gives_way_to_one_that_fits(tmp_path):
    file = describe(tmp_path, program=PROGRAM + "held = b'x' * (0 if width == '4' else 300 << 20)")
    options = ["--set", "width=2,4", "--max-kl", 0, "--memory", "200M", "--time", "2s"]
    tuned = cli_json("run", "m", "--runtime", file, *options, "--out", tmp_path)
    assert tuned["params"]["width"] == 4
    assert "observed, not enforced" in tuned["notes"][0]
    failed = cli(
        "run", "m", "--runtime", file, *options, "--set", "width=2", check=False, cwd=tmp_path
    )
    assert failed.returncode == 1
    assert "fits in memory" in failed.stderr


def opened(file):
    return DescribedProgram(file, Job("m", None, Texts("ab", "abcd"), "speed", 64, None, None, 1))


def test_a_ratio_is_to_the_lossless_default_whatever_is_set_or_inherited(tmp_path, monkeypatch):
    monkeypatch.setenv("SKIP", "2")
    program = opened(describe(tmp_path))
    assert "without your SKIP" in program.notes[0]
    with pytest.raises(WrongAnswerError, match=r"is 12, over 1\.05 times the default's 10"):
        program.check({"width": 2, "mode": "", "skip": 2.0}, Bounds(60))


def test_a_ratio_is_to_the_defaults_figure_on_the_same_text(tmp_path):
    text = re.sub(r'command = .*"9"]', "", DESCRIPTION).replace("{model}", "{prompt}")
    program = opened(describe(tmp_path, text, PROGRAM.replace("10 + skip", "len(model) + skip")))
    default = {"width": 2, "mode": "", "skip": ""}
    assert program.run(default, Bounds(60), confirming=False).figures == {"loss": 2}
    with pytest.raises(WrongAnswerError, match=r"is 6, over 1\.05 times the default's 4"):
        program.run(default | {"skip": 2.0}, Bounds(60), confirming=True)
    assert program.run(default, Bounds(60), confirming=True).figures == {"loss": 4}


def test_an_argument_may_be_too_long_for_a_files_name(tmp_path):
    assert opened(describe(tmp_path, DESCRIPTION.replace("-S", "模" * 100))).version


def test_a_name_that_the_result_cannot_hold_is_refused_before_the_search(tmp_path):
    run = ["run", os.fsdecode(b"m\xff"), "--runtime", describe(tmp_path), "--out", tmp_path]
    assert "not UTF-8" in refusal(*run)


def test_a_program_whose_path_has_an_equals_sign_can_be_launched(tmp_path):
    (program := tmp_path / "a=b").write_text('#!/bin/sh\necho "$A $1"')
    program.chmod(0o755)
    line = str(Launch((str(program), "false"), {"A": "1"}))
    assert subprocess.check_output(["sh", "-c", line]) == b"1 false\n"


def test_a_control_groups_limit_is_the_least_of_its_ancestors(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/a/b\n")
    (group := tmp_path / "sys/fs/cgroup/a/b").mkdir(parents=True)
    (group / "memory.max").write_text("max\n")
    assert memory_limit(tmp_path) is None
    (group.parent / "memory.max").write_text("4096\n")
    assert memory_limit(tmp_path) == 4096


# It leaves a grandchild in a session of its own, whose parent has gone.
ESCAPING = """
import os, sys, time
if not os.fork():
    os.setsid()
    if not os.fork():
        held = b'x' * (int(sys.argv[2]) << 20)
        open(sys.argv[1], 'w').write(str(os.getpid()))
        time.sleep(600)
    os._exit(0)
held = b'x' * (int(sys.argv[2]) << 20)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
time.sleep(float(sys.argv[3]))
"""


def escaping(folder, mib, seconds):
    return Launch((sys.executable, "-Sc", ESCAPING, str(folder / "pid"), str(mib), str(seconds)))


def test_a_time_out_ends_the_programs_descendants(tmp_path):
    with pytest.raises(HangError, match="no answer in 3 s"):
        run_to_end(escaping(tmp_path, 0, 600), Bounds(3))
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_memory_is_that_of_all_its_processes(tmp_path):
    assert 200 * MIB < run_to_end(escaping(tmp_path, 100, 2), Bounds(60)).peak_rss_bytes < 250 * MIB
    assert not is_running(int((tmp_path / "pid").read_text()))
    with pytest.raises(OutOfMemoryError):
        run_to_end(escaping(tmp_path, 100, 600), Bounds(60, 140 * MIB))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_tuner(tmp_path, number):
    pid = tmp_path / "pid"
    file = describe(tmp_path, program=ESCAPING.replace("float(sys.argv[3])", "600"))
    with started("run", pid, "--runtime", file, "--out", tmp_path) as tuner:
        grandchild = int(wait_until(lambda: pid.exists() and pid.read_text()))
        tuner.send_signal(number)
    wait_until(lambda: not is_running(grandchild), 30)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("constraints", "constrains", "unknown key 'constrains'; did you mean constraints?"),
        ("{width}", "{widht}", "did you mean width?"),
        ("{width}", "{width.real}", "unknown placeholder 'width.real'"),
        ("{width}", "{width", "lone brace"),
        ('"{width}"', "2", "neither the command nor the environment has {width}"),
        ("constraints", 'launch = [["sh", "{mode}"]]\nconstraints', "cannot hold a knob"),
        ("width != 5", "exit()", "may hold only"),
        ("width != 5", "depth > 1", "unknown name 'depth'"),
        ("width != 5", "width > 2", "the default config breaks a constraint"),
        ("(\\S+) ms", "ms", "needs one group"),
        ("high = 5", "high = 0", "knobs.width: from low to high"),
        ("high = 5", "high = 2.5", "needs a step"),
        ("max_ratio = 1.05", "", "give a min, a max or a max_ratio"),
        (json.dumps(sys.executable), '"no-such-program"', "no program no-such-program on PATH"),
        ("constraints", "schema_version = 2\nconstraints", "upgrade pinfer-tune"),
        ("[knobs]", "[knobs", "not valid TOML"),
    ],
)
def test_a_wrong_description_is_refused_with_its_cause(refused, tmp_path, old, new, cause):
    file = describe(tmp_path, DESCRIPTION.replace(old, new))
    assert cause in refused("run", "m", "--runtime", file, "--dry-run")


@pytest.mark.parametrize(
    ("text", "choices"),
    [("0,5", (0.5,)), ("0.2..1", (0.2, 0.5, 1)), ("2, unset", ("", 2)), ("0.10", (0.1,))],
)
def test_a_knob_takes_a_value_a_range_or_a_list(text, choices):
    assert Knob("k", "", (0.1, 0.5, 2.0)).narrowed(text).choices == choices


@pytest.mark.parametrize("text", ["1.5", "-1", "4..2", "many"])
def test_a_whole_knob_refuses_anything_else(text):
    with pytest.raises(InputError, match="threads"):
        Knob("threads", 2, (1, 2)).narrowed(text)


def test_a_constraint_passes_over_a_knob_that_is_unset():
    fits = Constraint("a + 1 <= b and not a % 2", ["a", "b"])
    assert [fits.holds({"a": a, "b": 4}) for a in (2, 3, 4, "")] == [True, False, False, True]


@pytest.mark.parametrize("text", ["a", "not a == false", "a == True", "a == 'true'"])
def test_a_constraint_takes_a_boolean_knob_for_one(text):
    assert [Constraint(text, ["a"]).holds({"a": a}) for a in ("true", "false")] == [True, False]


def test_a_figure_is_read_by_a_pattern_or_a_key():
    assert Reading(pattern=r"at (\S+)").read("at 1 at 2", "at 3") == 3
    assert Reading(key="0.avg").read('loading\n[{"avg": 4.5}]\n{"done": 1}', "") == 4.5
    for printed, cause in (("", "nothing for"), ("at nan", "'nan' where a number")):
        with pytest.raises(RunError, match=cause):
            Reading(pattern=r"at (\S+)").read(printed, "")


def test_the_manuals_descriptions_and_the_shipped_one_are_valid(tmp_path):
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / "runtimes.md").read_text(), re.DOTALL)
    assert len(examples) == 5
    for text in examples:
        file = read_description(describe(tmp_path, text))
        assert all(Constraint(one, [*file.knobs, "cores"]) for one in file.constraints)
    for name in ("main", "perplexity"):
        (tmp_path / name).touch(0o755)
    options = ["--runtime-path", tmp_path, "--set", "vram_budget=4", "--dry-run"]
    launch = cli_json("run", "m", "--runtime", "powerinfer", *options)["launch"]
    assert "--vram-budget 4.0 --reset-gpu-index" in " ".join(launch["command"])


def test_powerinfers_lossy_threshold_is_searched_only_with_a_budget(tmp_path):
    for name in ("main", "perplexity"):
        (tmp_path / name).touch(0o755)
    run = ["run", "m", "--runtime", "powerinfer", "--runtime-path", tmp_path, "--dry-run"]
    unasked, asked = (cli_json(*run, *more)["knobs"] for more in ([], ["--max-kl", 0.01]))
    assert unasked["predictor_threshold"]["searched"] == []
    assert asked["predictor_threshold"]["searched"] == [0.1, 0.25, 0.5, 1.0, 2.0]


def test_a_program_prints_in_the_c_locale_and_a_decimal_comma_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    text = "command = ['sh', '-c', 'echo took $LC_ALL$LC_NUMERIC {width},50 ms']\n"
    text += "speed = {pattern = 'took C .*?([0-9.]+) ms'}\nknobs.width = {values = [20]}"
    program = opened(describe(tmp_path, text))
    assert program.run({"width": 20}, Bounds(60), confirming=False).tokens_per_s == 20.5
