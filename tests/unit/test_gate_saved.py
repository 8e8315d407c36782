"""Saved results as operands, and what the gate writes."""

import codecs
import json
import shutil
from copy import deepcopy
from html import unescape
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

import click
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from pinfer_tune import Comparison, InputError, compare
from pinfer_tune.cli.gate import gate
from pinfer_tune.gate.thresholds import Thresholds, parse_thresholds

STORED = Path(__file__).parents[1] / "formats" / "1" / "results"
AWKWARD = "t.py::test[<b>a|b</b> *c* `d` & @you \x1b[0m 模型]"


@pytest.fixture(scope="module")
def real():
    """A file that pytest-benchmark wrote, without our counters."""
    content = json.loads((STORED / "pytest.json").read_text())
    return content | {"benchmarks": [content["benchmarks"][0] | {"extra_info": {}}]}


def run_gate(*arguments, **options):
    group, line = click.Group(commands=[gate]), ["gate", *map(str, arguments)]
    return CliRunner().invoke(group, line, catch_exceptions=False, **options)


def suite(real, times, **machine):
    def entry(name, samples):
        samples = samples if isinstance(samples, list) else [samples] * 20
        stats = {"median": sorted(samples)[len(samples) // 2], "rounds": len(samples)}
        first = real["benchmarks"][0]
        return first | {"fullname": name, "stats": first["stats"] | stats | {"data": samples}}

    info = deepcopy(real["machine_info"])
    info["cpu"] |= {"brand_raw": "Some CPU @ 3.00GHz"} | machine.pop("cpu", {})
    benchmarks = [entry(*item) for item in times.items()]
    return real | {"machine_info": info | machine, "benchmarks": benchmarks}


def llama_bench(*rows):
    common = {"build_commit": "abc", "cpu_info": "Some CPU", "gpu_info": "", "n_threads": 2}
    common |= {"model_type": "llama 1B Q4_0", "n_prompt": 0, "n_gen": 128}
    return [common | row | {"samples_ts": [row["avg_ts"] + d for d in (-1, 0, 1)]} for row in rows]


@pytest.fixture
def save(tmp_path):
    def save(*contents):
        paths = [tmp_path / f"{index}.json" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(json.dumps(content))
        return paths

    return save


def dated(content, date):
    if isinstance(content, list):
        return [row | {"test_time": date} for row in content]
    return content | {"datetime": date}


@pytest.fixture
def save_runs(tmp_path):
    """Saves five runs a side, on a machine without noise. Unless `apart`, the sides take turns."""

    def save_runs(baseline, candidate, *, apart=False):
        folders = tmp_path / "before", tmp_path / "after"
        for side, (folder, content) in enumerate(zip(folders, (baseline, candidate), strict=True)):
            folder.mkdir(exist_ok=True)
            for run in range(5):
                date = f"2026-01-0{1 + side * apart}T10:0{run}:0{side}+00:00"
                (folder / f"{run}.json").write_text(json.dumps(dated(content, date)))
        return folders

    return save_runs


def verdicts(found):
    return [check.verdict for check in found.checks]


def test_one_run_a_side_settles_no_timing(real, save):
    before = dict.fromkeys(["same", "slow", "fast"], 1)
    paths = save(suite(real, before), suite(real, before | {"slow": 2, "fast": 0.5}))
    for drift in (None, 0):
        found = compare(*paths, drift=drift)
        assert verdicts(found) == ["inconclusive"] * 3
    assert [(c.change, c.low) for c in found.checks] == [(0, None), (1, None), (-0.5, None)]
    assert "save five a side" in found.checks[0].reason


def test_drift_is_allowed_for_unless_the_sides_took_turns(real, save_runs):
    before = dict.fromkeys(["same", "slow", "fast", "drifted"], 1)
    sides = suite(real, before), suite(real, before | {"slow": 1.3, "fast": 0.7, "drifted": 1.07})
    clear = ["pass", "regression", "improved"]
    assert verdicts(compare(*save_runs(*sides))) == [*clear, "regression"]
    assert verdicts(compare(*save_runs(*sides), drift=0.03)) == [*clear, "inconclusive"]
    found = compare(*save_runs(*sides, apart=True))
    assert verdicts(found) == [*clear, "inconclusive"]
    assert "allows 4% for the machine's drift" in found.notes[-1]
    assert verdicts(compare(*save_runs(*sides, apart=True), drift=0)) == [*clear, "regression"]


def test_a_slowdown_that_spares_the_fastest_round_is_caught(real, save_runs):
    sides = suite(real, {"x": 1}), suite(real, {"x": [1] + [1.5] * 19})
    (check,) = compare(*save_runs(*sides)).checks
    assert (check.verdict, check.candidate) == ("regression", 1.5)


def test_several_runs_are_named_as_a_user_would(real, save_runs, tmp_path, monkeypatch):
    before, after = save_runs(suite(real, {"x": 1}), suite(real, {"x": 1.2}))
    (before / "._0.json").write_bytes(b"\0")
    (before / "notes.txt").write_text("no result")
    expected = compare(before, after).checks
    assert (expected[0].verdict, expected[0].low) == ("regression", pytest.approx(0.2))

    monkeypatch.chdir(tmp_path)
    files = [[f"{side}/{run}.json" for run in range(5)] for side in ("before", "after")]
    (storage := Path("storage/Linux-CPython-3.11-64bit")).mkdir(parents=True)
    for run, file in enumerate(files[0]):
        shutil.copy(file, storage / f"000{run}_main.json")
    for sides in (
        ("before/*.json", "after/[0-9].json"),
        files,
        (before.glob("?.json"), tuple(map(Path, files[1]))),
        map(",".join, files),
        ("storage", "after/"),
    ):
        assert compare(*sides).checks == expected

    flat = [shutil.copy(file, f"v{1 + (file in files[1])}-{file[-6:]}") for file in chain(*files)]
    for expanded in (chain(*files), flat):
        result = run_gate(*expanded, "--json")
        assert Comparison.model_validate_json(result.stdout).checks == expected


def test_the_same_run_twice_is_no_evidence(real, save, save_runs):
    one, copy, slow, slow_copy = save(*(suite(real, {"x": time}) for time in (1, 1, 2, 2)))
    copy.write_text(json.dumps(json.loads(one.read_text()), indent=4))
    found = compare([one, one, copy], [slow, slow_copy])
    assert (found.verdict, found.notes[2][-15:]) == ("inconclusive", "3 of the files.")
    before, _ = save_runs(suite(real, {"x": 1}), suite(real, {"x": 1}))
    assert compare(before, before).verdict == "inconclusive"


def test_runs_that_do_not_belong_together_are_not_pooled(real, save, save_runs, tmp_path):
    before, after = save_runs(suite(real, {"x": 1}), suite(real, {"x": 1}))
    elsewhere, other_tool = save(
        suite(real, {"x": 1}, cpu={"count": 999}), llama_bench({"avg_ts": 9})
    )
    assert compare([before, elsewhere], after).verdict == "incomparable"
    (tmp_path / "empty").mkdir()
    for side, words in [
        ([before, other_tool], "1.json from llama-bench"),
        ([before, STORED.parent / "tile"], "must be alone on its side"),
        ([before, "git:main"], "must be the only one"),
        (f"{elsewhere},missing.json", "'missing.json' is no file"),
        (tmp_path / "none-*.json", "no file matches"),
        (tmp_path / "empty", "no results in .json files"),
        ([], "at least one file"),
    ]:
        with pytest.raises(InputError, match=words):
            compare(side, after)


@pytest.mark.parametrize(
    ("machine", "verdict", "words"),
    [
        ({"cpu": {"hz_actual": [1, 0], "brand_raw": "Some CPU @ 2.1 GHz"}}, "pass", ""),
        ({"node": "runner-7"}, "pass", "against runner-7"),
        ({"cpu": {"brand_raw": "Other CPU"}}, "incomparable", "Some CPU against Other CPU"),
        ({"cpu": {"count": 999}}, "incomparable", "against 999"),
        ({"cpu": {"brand_raw": None}}, "incomparable", "does not name its processor"),
    ],
)
def test_another_machine_never_passes_but_another_frequency_does(
    real, save_runs, machine, verdict, words
):
    found = compare(*save_runs(suite(real, {"x": 1}), suite(real, {"x": 1}, **machine)))
    assert found.verdict == verdict
    assert words in found.model_dump_json()


def test_a_renamed_benchmark_fails_until_it_is_left_out(real, save):
    paths = save(suite(real, {"old": 1, "x": 1}), suite(real, {"new": 1, "x": 1}))
    result = run_gate(*paths, "--threshold", "olde=off")
    assert result.exit_code == 2
    assert "missing from the candidate" in result.stdout
    assert "did you mean old?" in result.stdout
    (config := paths[0].with_name("gate.toml")).write_text('[threshold]\nold = "off"\nx = "7,5 %"')
    result = run_gate(*paths, "--config", config)
    assert result.exit_code == 0
    assert "7.5%" in result.stdout


def test_llama_bench_tests_are_told_apart_by_the_options_that_vary(save, save_runs):
    rows = [{"avg_ts": 400}, {"avg_ts": 300, "n_threads": 1}, {"avg_ts": 900, "n_prompt": 512}]
    slower = [row | {"build_commit": "def"} for row in (rows[0] | {"avg_ts": 300}, *rows[1:])]
    found = compare(*save_runs(llama_bench(*rows), llama_bench(*slower)))
    assert {check.benchmark: check.verdict for check in found.checks} == {
        "llama 1B Q4_0::tg128[n_threads=2]": "regression",
        "llama 1B Q4_0::tg128[n_threads=1]": "pass",
        "llama 1B Q4_0::pp512+tg128": "pass",
    }
    assert "build_commit: abc against def" in found.notes[-1]
    with_blas = llama_bench(rows[0] | {"cpu_info": "OpenBLAS, Some CPU"})
    assert "BLAS: none against OpenBLAS" in compare(*save(llama_bench(rows[0]), with_blas)).notes[0]
    on_gpu = llama_bench(rows[0] | {"gpu_info": "Some GPU"})
    assert compare(*save(llama_bench(rows[0]), on_gpu)).verdict == "incomparable"


def test_our_own_results_gate_counters_on_any_machine_but_only_on_the_same_tokens(save_runs):
    ours = json.loads((STORED / "bench.json").read_text()) | {"speed_error": 0}

    def judge(**changes):
        return {c.metric: c.verdict for c in compare(*save_runs(ours, ours | changes)).checks}

    passing = judge()
    assert set(passing.values()) == {"pass"}
    for metric, factor in [("tokens_per_s", 0.8), ("hit_rate", 0.999), ("peak_rss_bytes", 99)]:
        assert judge(**{metric: ours[metric] * factor}) == passing | {metric: "regression"}
    assert judge(kl=0.5)["kl"] == "regression"
    elsewhere = judge(device=ours["device"] | {"cpu": "Other"})
    assert elsewhere == passing | {"tokens_per_s": "incomparable"}
    on_arm = ours["device"] | {"isa": "neon"}
    for hit_rate, verdict in ((0.99, "inconclusive"), (0.9, "regression")):
        assert judge(device=on_arm, hit_rate=hit_rate)["hit_rate"] == verdict
    assert judge(work="other") == {"tokens_per_s": "incomparable"}


def test_stored_results_open_whole():
    stored = json.loads((STORED / "gate.json").read_text())
    assert Comparison.model_validate(stored).model_dump(exclude_unset=True) == stored
    found = compare(STORED / "pytest.json", STORED / "pytest.json", counters_only=True)
    assert (found.verdict, len(found.checks)) == ("pass", 4)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_result_that_windows_saved_is_the_same(tmp_path, encode):
    original = STORED / "bench.json"
    (copy := tmp_path / "BENCH.TXT").write_bytes(encode(original.read_text()))
    assert compare(original, copy).checks == compare(original, original).checks


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda ours: ours | {"schema_version": 99}, "upgrade pinfer-tune"),
        (lambda ours: ours | {"tokens_per_s": 0}, "tokens_per_s: Input should be greater than 0"),
        (lambda ours: {k.replace("hit_rate", "hitrate"): v for k, v in ours.items()}, "hitrate"),
        (lambda ours: {"some": "thing"}, "holds no results"),
        (lambda ours: [], "holds no results"),
        (lambda ours: llama_bench({"avg_ts": 9}), "the candidate from llama-bench"),
        (lambda ours: llama_bench({"avg_ts": 9}, {"avg_ts": 8}), "tg128 twice"),
    ],
)
def test_a_result_that_cannot_be_used_says_why(save, edit, words):
    ours = json.loads((STORED / "bench.json").read_text())
    with pytest.raises(InputError, match=words):
        compare(*save(ours, edit(ours)))


@pytest.mark.parametrize(
    ("setting", "timing", "counter"),
    [
        ("test_a=9%", 0.09, 0),
        ("t.py::test_a[x=1]=9%", 0.09, 0),
        ("test_*=off", None, None),
        ("test=9%", 0.05, 0),
        ("time_s=off", None, 0),
        ("test_a:reads=2%", 0.05, 0.02),
        ("test_b:reads=2%", 0.05, 0),
    ],
)
def test_a_threshold_names_benchmarks_or_metrics(setting, timing, counter):
    limits, name = Thresholds(*parse_thresholds([setting])), "t.py::test_a[x=1]"
    assert (limits.for_timing(name, "time_s"), limits.for_exact(name, "reads")) == (timing, counter)


def test_every_output_has_every_verdict_and_names_stay_text(real, save_runs, tmp_path):
    before = dict.fromkeys([AWKWARD, "same", "unclear", "lost"], 1)
    after = {AWKWARD: 2, "same": 1, "unclear": 1.05}
    paths = save_runs(suite(real, before), suite(real, after), apart=True)
    junit, summary = tmp_path / "new" / "gate.xml", tmp_path / "summary.md"
    summary.write_text("Earlier.\n")
    options = ["--junit", junit, "--markdown", summary, "--build", "make"]
    env = {"GITHUB_STEP_SUMMARY": str(summary)}
    result, shown = run_gate(*paths, *options, env=env), ascii(AWKWARD[:-3])[1:-1]
    assert result.exit_code == 1
    assert shown in result.stdout
    assert "--build has no effect on a saved result" in result.stdout

    (tests,) = ElementTree.parse(junit).getroot()
    assert [tests.get(key) for key in ("tests", "failures", "errors", "skipped")] == list("4111")
    cases = tests.findall("testcase")
    assert [case[0].tag for case in cases] == ["failure", "system-out", "skipped", "error"]
    assert cases[0].get("classname").startswith(shown)

    html = MarkdownIt().enable("table").render(summary.read_text())
    assert html.startswith("<p>Earlier.</p>\n<h3>Verdict: regression")
    assert html.count("<td>") == 4 * 7
    assert shown in unescape(html)
    assert not any(tag in html for tag in ("<b>", "<em>", "<code>"))
