"""`plan`, on a device whose rates are made up, so that the right speeds are known."""

import json

import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from mock_hub import MockHub
from support import cli, cli_json, make_checkpoint, refusal

from pinfer_tune.system.units import GIB, MIB

LAYERS, HIDDEN, NEURONS, EXPERTS, CHOSEN, VOCAB = 32, 4096, 1024, 64, 4, 32_000
CONFIG = {
    "model_type": "mixtral", "num_hidden_layers": LAYERS, "hidden_size": HIDDEN,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": VOCAB,
    "num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "intermediate_size": NEURONS,
    "max_position_embeddings": 131072,
}  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("large")).joinpath("config.json").write_text(
        json.dumps(CONFIG)
    )
    return folder


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    """Every kernel goes through 50 GB/s, and 1,000 G multiply-adds. The disk reads 1 GB/s."""
    found = cli_json("devices")
    assert min(kernel["operation_s"] for kernel in found["rates"]["kernels"].values()) > 0
    found["memory_bytes_per_s"], found["available_memory_bytes"] = 1e12, 10 * GIB
    kernel = {"call_s": 0, "operation_s": 1e-12, "byte_s": 2e-11, "scattered_byte_s": 2e-11}
    found["rates"]["kernels"] = dict.fromkeys(found["rates"]["kernels"], kernel)
    found["rates"]["attention"] = {"byte_s": 2e-11, "operation_s": 0, "prompt_operation_s": 1e-12}
    found["storage"]["drag"] = {"read_s": 0, "byte_s": 0}
    for read in found["storage"]["random_reads"]:
        read["bytes_per_s"] = 1e9
    (path := tmp_path_factory.mktemp("device") / "device.json").write_text(json.dumps(found))
    return path


def by_quant(plan):
    return {option["quant"]: option for option in plan["options"]}


def test_in_memory_the_speeds_are_those_of_the_weights_and_the_kv_cache(model, device):
    plan = cli_json("plan", model, "--device", device, "--memory", "40G", "--context", 8192)
    option, prompt = by_quant(plan)["q8_0"], plan["workload"]["prompt_tokens"]
    weights = LAYERS * HIDDEN * (2 * (HIDDEN + 1024) + 3 * CHOSEN * NEURONS)
    token_s = (weights + VOCAB * HIDDEN) * (34 / 32 * 2e-11 + 1e-12)
    kv_cache_s = LAYERS * 2 * 1024 * 2 * (prompt + 8192) / 2 * 2e-11
    assert 1 / option["tokens_per_s"] == pytest.approx(token_s + kv_cache_s, rel=0.03)
    prompt_s = 1e-12 * (weights + LAYERS * 2 * HIDDEN * prompt / 2)
    assert 1 / option["prefill_tokens_per_s"] == pytest.approx(prompt_s, rel=0.15)
    assert option["disk_bytes"] == pytest.approx(29.2e9, rel=0.02)
    assert (option["limit"], by_quant(plan)["f16"]["limit"]) == ("weights", "disk")
    with_more = option["with_twice_the_memory"]["tokens_per_s"]
    assert with_more == pytest.approx(option["tokens_per_s"], rel=1e-3)


def test_what_more_memory_or_a_faster_disk_would_give_is_what_a_plan_for_them_gives(model, device):
    def four_bits(*options):
        return by_quant(cli_json("plan", model, "--device", device, *options))["q4_0"]

    usual = four_bits()
    assert usual["limit"] == "disk"
    for change, options in (
        ("with_twice_the_memory", ["--memory", "16 GiB"]),
        ("with_twice_the_disk_speed", ["--disk-speed", "2 GB/s"]),
    ):
        speed = four_bits(*options)["tokens_per_s"]
        assert usual[change]["tokens_per_s"] == pytest.approx(speed, rel=0.02)
        assert speed > 1.4 * usual["tokens_per_s"]


@pytest.mark.parametrize(("speed", "expected"), [(1, "q8_0"), (16, "q4_0"), (999, "q4_0")])
def test_it_recommends_the_most_precise_that_is_fast_enough(model, device, speed, expected):
    options = [model, "--device", device, "--memory", "99G", "--min-speed", speed]
    plan, printed = cli_json("plan", *options), cli("plan", *options).stdout
    assert plan["options"][plan["recommended"]]["quant"] == expected
    assert printed.startswith("Modelled")
    assert ("None reaches" in printed) == (speed == 999)
    assert f"pinfer-tune run {model} --quant {expected} --memory" in printed


def test_the_least_memory_is_the_dry_runs_and_below_it_nothing_is_recommended(model, device):
    result = cli("plan", model, "--device", device, "--memory", "99M", "--json", check=False)
    plan = json.loads(result.stdout)
    least = by_quant(plan)["q4_0"]["least_memory_bytes"]
    assert (result.returncode, plan["recommended"]) == (2, None)
    assert f"the minimum is {least // MIB} MiB" in result.stderr
    dry = cli_json("run", model, "--quant", "q4_0", "--dry-run")
    assert least == dry["least_memory_bytes"]


def test_a_repository_is_planned_from_its_headers(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "head_dim": 32}
    files = {
        f"Tiny-{kind.name}.gguf": convert(
            make_checkpoint(tmp_path / kind.name, **sizes), lambda _, kind=kind: kind
        )
        for kind in (Type.Q4_0, Type.Q8_0)
    }
    with MockHub(tmp_path) as hub:
        hub.publish("Owner/Tiny-GGUF", files | {"mmproj-F16.gguf": b"no", "Odd-Q1_9.gguf": b"no"})
        result = cli("plan", "Owner/Tiny-GGUF", "--workload", "rag", "--json", env=hub.env())
        sent_bytes = sum(request.sent_bytes for request in hub.requests)
    options = by_quant(json.loads(result.stdout))
    assert list(options) == ["Q8_0", "Q4_0"]
    assert "Left out" in result.stderr
    for name, option in options.items():
        assert option["disk_bytes"] == pytest.approx(
            files[f"Tiny-{name}.gguf"].stat().st_size, rel=0.05
        )
        assert min(option["tokens_per_s"], option["prefill_tokens_per_s"]) > 0
    assert sent_bytes < 0.05 * options["Q4_0"]["disk_bytes"]


def test_other_models_are_not_taken_for_precisions(tmp_path, device):
    def file(name, kind, neurons):
        sizes = {"hidden_size": 256, "intermediate_size": neurons, "head_dim": 32}
        made = convert(make_checkpoint(tmp_path / name, **sizes), lambda _: kind)
        return made.rename(tmp_path / f"{name}-{kind.name}.gguf")

    ours, other = [file("a", Type.Q8_0, 128), file("b", Type.Q4_0, 128)], file("c", Type.F16, 512)
    assert "are not one model" in refusal("plan", ours[0], other, "--device", device)
    result = cli("plan", *ours, other, "--device", device, "--json")
    assert list(by_quant(json.loads(result.stdout))) == ["Q8_0", "Q4_0"]
    assert "c-F16.gguf is another model" in result.stderr


def test_bad_input_is_named(model, tmp_path):
    (quick := tmp_path / "quick.json").write_text(cli("devices", "--quick", "--json").stdout)
    assert "without --quick" in refusal("plan", model, "--device", quick)
    assert "must be more than 0" in refusal("plan", model, "--disk-speed", "0 MB/s")
    assert "a replay has FFN layers only" in refusal("plan", "builtin")
