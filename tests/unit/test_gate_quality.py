"""A candidate of lower quality does not pass, whatever its speed."""

import json
from pathlib import Path

import pytest

from pinfer_tune import compare

FORMATS = Path(__file__).parents[1] / "formats"
BENCH, PYTEST = (
    json.loads((FORMATS / "1" / "results" / name).read_text())
    for name in ("bench.json", "pytest.json")
)


@pytest.fixture
def judge(tmp_path):
    def judge(*contents, **options):
        paths = tmp_path / "before.json", tmp_path / "after.json"
        for path, content in zip(paths, contents, strict=True):
            path.write_text(json.dumps(content))
        return compare(*paths, **{"counters_only": True} | options)

    return judge


def bench(quant, error=None, share=1, **others):
    conversion = None if error is None else {"share": share, "error": error}
    return BENCH | {"quant": quant, "conversion": conversion} | others


@pytest.mark.parametrize(
    ("metric", "before", "after", "verdict"),
    [
        ("source_kl", 0.01, 0.2, "regression"),
        ("source_kl", 1e-5, 0.003, "regression"),
        ("source_kl", 0.1, 0.13, "regression"),
        ("source_kl", 0, 2e-5, "pass"),
        ("source_kl", 0.2, 0.21, "pass"),
        ("source_kl", 0.2, 0.01, "improved"),
        ("source_error", 0, 5e-4, "pass"),
        ("source_error", 0.01, 0.1, "regression"),
    ],
)
def test_the_loss_against_the_models_file_is_judged_first(judge, metric, before, after, verdict):
    found = judge(BENCH | {metric: before}, BENCH | {metric: after}, counters_only=False)
    first = found.checks[0]
    assert (first.metric, first.candidate, first.verdict) == (metric, after, verdict)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (bench("q8_0", 0.005), bench("q4_0", 0.09), "regression"),
        (bench("q8_0"), bench("q4_0"), "regression"),
        (bench("own", 0, share=0), bench("own", 0.005, share=0.5), "regression"),
        (bench("f16", 1e-5), bench("q8_0", 0.005, source_kl=0.004), "regression"),
        (bench("q8_0", 0.005, source_kl=0.004), bench("q4_0", 0.09, source_kl=None), "regression"),
        (bench("q4_0", 0.09), bench("q8_0", 0.005), "pass"),
        (bench("q4_0", 0.09), bench("q4_0", 0.09, source_kl=0.2), "pass"),
        (bench("f16"), bench("q4_0", 0, share=0), "pass"),  # the file itself is q4_0
    ],
)
def test_where_it_is_unknown_a_lower_precision_does_not_pass(judge, before, after, verdict):
    assert judge(before, after).verdict == verdict


def test_a_lower_precision_can_be_accepted_by_name(judge):
    measured = bench("q8_0", source_kl=0.01), bench("q4_0", source_kl=0.2)
    assert judge(*measured, threshold=100).verdict == "regression"
    assert judge(*measured, thresholds={"source_kl": 20}).verdict == "pass"
    found = judge(bench("q8_0"), bench("q4_0"), thresholds={"source_kl": None})
    assert (found.verdict, found.notes) == ("pass", [])


def test_a_suite_that_recorded_no_precision_cannot_vouch_for_a_lossy_one(judge):
    def with_loss(source_kl):
        content = json.loads(json.dumps(PYTEST))
        content["benchmarks"][0]["extra_info"]["pinfer_tune"]["counters"]["source_kl"] = source_kl
        return content

    assert judge(PYTEST, with_loss(0.2)).verdict == "inconclusive"
    assert judge(PYTEST, with_loss(0)).verdict == "pass"
    assert judge(with_loss(0.01), PYTEST).verdict == "incomparable"


def test_a_suite_records_its_precision_for_when_the_model_is_gone(judge):
    def stored(**packed):
        content = json.loads((FORMATS / "2" / "results" / "pytest.json").read_text())
        facts = content["benchmarks"][0]["extra_info"]["pinfer_tune"]
        if packed:
            facts["packed"] = packed
            del facts["counters"]["source_kl"]
        return content

    assert [check.verdict for check in judge(stored(), stored()).checks] == ["pass"] * 5
    first = judge(stored(quant="q8_0", error=0.005), stored()).checks[0]
    assert first.verdict == "regression"
    assert "from q8_0 (a relative error of 0.50%) to q4_0" in first.reason


def test_a_looser_budget_of_its_own_does_not_excuse_a_loss(judge):
    looser = BENCH | {"limits": BENCH["limits"] | {"kl": 0.5}}
    found = judge(BENCH, looser | {"kl": 0.3})
    assert (found.verdict, found.checks[-1].budget) == ("regression", 0.01)
    assert judge(BENCH, looser | {"kl": 0.008}).verdict == "pass"
    assert judge(looser, looser | {"kl": 0.3}).verdict == "pass"


def test_nor_does_llama_bench_pass_a_coarser_kv_cache(judge):
    test = {"cpu_info": "CPU", "model_type": "llama", "n_prompt": 0, "n_gen": 8, "samples_ts": [9]}
    full, coarse = ([test | {"type_k": kind, "type_v": "f16"}] for kind in ("f16", "q4_0"))
    first = judge(full, coarse, counters_only=False).checks[0]
    assert (first.metric, first.candidate, first.verdict) == ("kv_cache_bits", 10, "regression")
    assert judge(coarse, full, counters_only=False).verdict == "inconclusive"


def test_a_run_too_short_for_a_speed_still_has_its_counters_judged(judge):
    short = BENCH | {"tokens_per_s": None, "latency_p99_s": None, "hit_rate": 0.5}
    found = {c.metric: c.verdict for c in judge(BENCH, short, counters_only=False).checks}
    assert (found["tokens_per_s"], found["hit_rate"]) == ("inconclusive", "regression")
