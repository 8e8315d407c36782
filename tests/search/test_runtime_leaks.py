"""Nothing that `run --runtime` shows or stores holds a secret, or the user's text.

Every secret here is made up.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, cli_json, install_plugin, refusal

from pinfer_tune.deploy.texts import Texts
from pinfer_tune.system.errors import InputError
from pinfer_tune.targets.external.described import DescribedProgram
from pinfer_tune.targets.external.description import read_description
from pinfer_tune.targets.external.program import Job
from pinfer_tune.targets.external.watching import Bounds

FORMATS = Path(__file__).parents[1] / "formats"
SECRETS = {
    "REGION": "plain-name-Zq81x",
    "API_KEY": "after a 'flag' Hk27$v",
    "HF_TOKEN": "after-equals-Mw54p",
    "SECRET": "in-a-url-Rt93c",
}
INHERITED = {"SERVICE_TOKEN": "inherited-Bn66d"}
TEXT = " ".join(f"zebra{number} grazes" for number in range(60))

# One width fails, and another prints no speed. Both repeat all that they were given.
PROGRAM = """
import json, os, sys
names = ["WIDTH", "CACHE", "REGION", "SERVICE_TOKEN"]
given = [*map(os.environ.get, names), *sys.argv[1:]]
if os.environ["WIDTH"] == "1":
    sys.exit("error: too narrow for " + " ".join(map(str, given)))
print(json.dumps(given))
if os.environ["WIDTH"] != "2":
    print(os.environ["WIDTH"], "tok/s")
"""
DESCRIPTION = """
command = [
    PYTHON, "-S", "{folder}/toy.py", "--api-key", "<API_KEY>", "--hf-token=<HF_TOKEN>",
    "https://me:<SECRET>@example.invalid/{width}", "{prompt}",
]
environment = { WIDTH = "{width}", CACHE = "{width}GB", REGION = "<REGION>" }
speed = { pattern = '(\\d+) tok/s' }
knobs.width = { default = 3, low = 1, high = 4 }
"""


def describe(folder, text=DESCRIPTION):
    for name, value in SECRETS.items():
        text = text.replace(f"<{name}>", value)
    (folder / "toy.py").write_text(PROGRAM)
    (folder / "toy.toml").write_text(text.replace("PYTHON", json.dumps(sys.executable)))
    return folder / "toy.toml"


def opened(file, model="m"):
    return DescribedProgram(file, Job(model, None, Texts("ab", "cd"), "speed", 64, None, None, 1))


def leaked(*outputs):
    """The secrets whose ends show, which finds one however its start was quoted or cut."""
    everything = b"".join(one if isinstance(one, bytes) else one.encode() for one in outputs)
    return [one for one in (SECRETS | INHERITED).values() if one[-6:].encode() in everything]


def tune(folder, *options):
    out, run = folder / "out", ["run", "--runtime", describe(folder), "--trials", 2]
    printed = cli(*run, "--time", "10m", "--out", out, *options, env=os.environ | INHERITED)
    return out, printed.stdout + printed.stderr


def stored(out):
    return b"".join(path.read_bytes() for path in out.iterdir())


def launched(line, **variables):
    run = ["sh", "-c", line]
    return subprocess.run(run, env=os.environ | variables, capture_output=True, text=True)


def test_no_secret_is_shown_or_stored_and_the_launch_works_with_its_variables(tmp_path):
    out, printed = tune(tmp_path, "--set", "width=1..3")
    shown = [printed, cli("report", out, "--json").stdout, refusal("generate", out, "hi")]
    assert leaked(stored(out), *shown) == []
    assert "too narrow for 1 1GB *** *** --api-key ***" in (out / "trials.csv").read_text()
    assert "REGION (the value of REGION), API_KEY (the value of --api-key)" in printed

    line = printed.partition("Run it with: ")[2].splitlines()[0]
    assert shown[-1].endswith(f"launch it with: {line}\n")
    assert json.loads(launched(line, **SECRETS).stdout.splitlines()[0]) == [
        "3", "3GB", SECRETS["REGION"], None, "--api-key", SECRETS["API_KEY"],
        f"--hf-token={SECRETS['HF_TOKEN']}", f"https://me:{SECRETS['SECRET']}@example.invalid/3",
        "Once upon a time",
    ]  # fmt: skip
    unset = launched(line)
    assert (unset.stdout, "REGION" in unset.stderr) == ("", True)


def test_the_users_text_is_not_stored_with_a_fault(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    out, printed = tune(tmp_path, "--set", "width=1..3", "--text", tmp_path / "text.txt")
    assert b"zebra" not in stored(out)
    assert "(exit status 1); its output is not kept" in (out / "trials.csv").read_text()
    assert "error: too narrow" in printed
    assert "zebra" not in printed


def test_a_dry_run_and_a_failed_first_run_show_no_secret(tmp_path):
    run = ["run", "https://me:in-a-url-Rt93c@example.invalid", "--runtime"]
    run += [describe(tmp_path, DESCRIPTION.replace("{prompt}", "{model}")), "--out", tmp_path / "o"]
    planned = cli(*run, "--dry-run").stdout
    failed = cli(*run, "--set", "width=1", check=False, env=os.environ | INHERITED).stderr
    assert "too narrow" in failed
    assert leaked(planned, failed) == []
    assert "Set these first" in planned


def test_a_description_names_a_variable_without_its_value(tmp_path, monkeypatch):
    text = DESCRIPTION.replace("<REGION>", "{env:MINE}").replace("<API_KEY>", "a-{env:KEY}")
    program = opened(describe(tmp_path, text.replace("'(\\d+) tok/s'", "'Zq(81)x.*a-(?:Hk)'")))
    monkeypatch.setenv("MINE", SECRETS["REGION"])
    with pytest.raises(InputError, match="needs the variable KEY, which is not set"):
        program.run({"width": 3}, Bounds(60), confirming=False)
    monkeypatch.setenv("KEY", "Hk27")
    assert program.run({"width": 3}, Bounds(60), confirming=False).tokens_per_s == 81
    launch = program.launch({"width": 3})
    assert launch.environment["REGION"] == "{env:MINE}"
    assert 'REGION="${MINE:?}"' in str(launch)


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--token", "{width}", "--max-tokens", "8"], "--token 3 --max-tokens 8"),
        (["--key", "one", "--key", "two"], "--key {env:KEY} --key {env:KEY_2}"),
        (["--pwd", "one"], "--pwd {env:PWD_2}"),
        (["-H", "Authorization: Bearer one"], "-H Authorization: Bearer {env:AUTHORIZATION}"),
        (["-c", "A=one B={width} x --secret two"], "-c A={env:A} B=3 x --secret {env:SECRET}"),
        (["-e", "OPTIONS=n={width},id=one"], "-e OPTIONS=n=3{env:OPTIONS_PART_1}"),
        (['{{"n": {width}, "token": "one"}}'], '{"n": 3, "token": "{env:TOKEN}"}'),
    ],
)
def test_a_launch_keeps_the_knobs_and_refers_to_the_rest(tmp_path, words, shown):
    text = f"command = {json.dumps(['sh', *words, '{width}'])}\n"
    file = describe(tmp_path, text + DESCRIPTION[DESCRIPTION.index("speed") :])
    assert " ".join(opened(file).launch({"width": 3}).command[1:-1]) == shown


def test_a_new_key_resumes_the_study_and_another_setting_does_not(tmp_path):
    def version(placeholder):
        return opened(describe(tmp_path, DESCRIPTION.replace(placeholder, "other"))).version

    assert version("<nothing>") == version("<API_KEY>") != version("<REGION>")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("<API_KEY>", "<API_KEY>{", "word 5 of command: it has a lone brace"),
        ("<REGION>", "{<REGION>}", "environment.REGION: it has an unknown placeholder"),
        ('REGION = "<REGION>"', '"REGION=<REGION>" = ""', "'REGION=' is no name"),
        ("PYTHON", '"TOKEN=<HF_TOKEN>"', "no program TOKEN=***"),
    ],
)
def test_a_wrong_description_is_refused_without_its_secret(tmp_path, old, new, cause):
    with pytest.raises(InputError) as refused:
        opened(describe(tmp_path, DESCRIPTION.replace(old, new)))
    assert leaked(str(refused.value)) == []
    assert cause in str(refused.value)


def test_a_version_1_config_is_shown_without_its_secrets(tmp_path):
    tuned = json.loads((FORMATS / "1/runtime/tuned.json").read_text())
    tuned["runtime"]["launch"]["command"] += ["--api-key", SECRETS["API_KEY"]]
    tuned["runtime"]["launch"]["environment"]["REGION"] = SECRETS["REGION"]
    (tmp_path / "tuned.json").write_text(json.dumps(tuned))
    line = refusal("generate", tmp_path, "hi").partition("launch it with: ")[2]
    assert leaked(line) == []
    assert line.startswith('env RATE=30 REGION="${REGION:?}" ')
    assert launched(line, **SECRETS).stdout == f"30 0 --api-key {SECRETS['API_KEY']}\n"


def test_a_stored_description_with_references_opens():
    file = read_description(FORMATS / "2/runtime/references.toml")
    assert file.variables(file.command) == ["SERVICE_TOKEN", "SERVICE_KEY"]


PLUGIN = """
from types import SimpleNamespace
from pinfer_tune.plugin import hookimpl
from pinfer_tune.targets.external.knobs import Knob
from pinfer_tune.results.launch import Launch

def launch(values):
    return Launch(("toy", "--key", "made-up"), {"N": "2", "A": "made-up too"})

@hookimpl
def pinfer_tune_runtimes():
    knobs = [Knob("n", 2, (1, 2))]
    program = SimpleNamespace(name="toy", knobs=knobs, notes=[], allows=bool, launch=launch)
    program.model_file = None
    return [SimpleNamespace(name="toy", open=lambda job: program)]
"""


def test_a_plugins_launch_loses_its_secrets_too(tmp_path):
    env = install_plugin(tmp_path, "toy_runtime", PLUGIN)
    assert cli_json("run", "--runtime", "toy", "--dry-run", env=env)["launch"] == {
        "command": ["toy", "--key", "{env:KEY}"],
        "environment": {"N": "2", "A": "{env:A}"},
    }
