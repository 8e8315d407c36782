"""Both of llama.cpp's dialects, on stand-ins that print only a --help and a list of devices."""

import configparser
import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import gguf
import pytest
from gguf_files import convert, with_keys
from pinfer_tune.plugins.llama_cpp import client
from pinfer_tune.plugins.llama_cpp import dialect as llama_dialect
from pinfer_tune.plugins.llama_cpp import program as llama_program
from pinfer_tune.plugins.llama_cpp.build import Build
from pinfer_tune.plugins.llama_cpp.client import divergence
from pinfer_tune.plugins.llama_cpp.dialect import Dialect, arguments
from pinfer_tune.plugins.llama_cpp.knobs import allows
from pinfer_tune.plugins.llama_cpp.program import LlamaServer, open_server
from support import cli, cli_json, edit_config, make_checkpoint, pack, refusal

from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.gate.configs import Config, _runtime_sides
from pinfer_tune.hooks import registry
from pinfer_tune.measure.speed import RuntimeMeasured
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.tuned import RuntimeBudget, RuntimeTuned, Setting
from pinfer_tune.store.store import name_parts
from pinfer_tune.system.errors import InputError, RunError, WrongAnswerError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.connection import Api, Connection
from pinfer_tune.targets.external.described_server import DescribedServer
from pinfer_tune.targets.external.driver import Plan, Timing
from pinfer_tune.targets.external.program import Job
from pinfer_tune.targets.external.watching import Bounds

COMMON = {
    "-m,    --model FNAME": "MODEL",
    "-c,    --ctx-size N": "CTX_SIZE",
    "-t,    --threads N": "THREADS",
    "--poll <0...100>": None,
    "-fa,   --flash-attn [on|off|auto]": "FLASH_ATTN",
    "--repack, -nr, --no-repack": "REPACK",
    "-ngl,  --gpu-layers, --n-gpu-layers N": "N_GPU_LAYERS",
    "-ncmoe, --n-cpu-moe N": "N_CPU_MOE",
    "--list-devices": None,
    "-np,   --parallel N": "N_PARALLEL",
    "-b,    --batch-size N": "BATCH",
    "-ub,   --ubatch-size N": "UBATCH",
    "-ctk,  --cache-type-k TYPE": "CACHE_TYPE_K",
    "--models-preset PATH": "MODELS_PRESET",
}
DIALECTS = {
    "older": {"--mmap, --no-mmap": "MMAP", "--mlock": "MLOCK", "-dio,  --direct-io": "DIO"},
    "newer": {"-lm,   --load-mode MODE": "LOAD_MODE", "--moe-cache-mib N": "MOE_CACHE_MIB"},
}


def stand_in(folder, dialect, device="BLAS: MKL (0 MiB, 0 MiB free)", features=""):
    entries = (
        f"{flags:40}unlike --mmap or --load-mode\n"
        + f"{'':40}(env: LLAMA_ARG_{name})\n" * bool(name)
        for flags, name in (COMMON | DIALECTS[dialect]).items()
    )
    (folder / "llama-server").write_text(
        f"#!/bin/sh\ncase $1 in\n--help) echo '{''.join(entries)}';;\n"
        f"--list-devices) echo 'Available devices:\n  {device}';;\n"
        + f"--model) echo 'I system_info: n_threads = 1 / 2 | CPU : {features} |' >&2; exit 1;;\n"
        * bool(features)
        + "esac\n"
    )
    (folder / "llama-server").chmod(0o755)
    return folder


@pytest.mark.parametrize(
    ("mode", "older"),
    [("none", "--no-mmap"), ("dio", "--direct-io"), ("mmap+mlock", "--mmap --mlock")],
)
def test_the_load_mode_is_spelt_as_the_binary_spells_it(tmp_path, mode, older):
    for dialect, expected in (("older", older), ("newer", f"--load-mode {mode}")):
        values = {"load_mode": mode, "repack": "off", "flash_attn": "auto"}
        options = Dialect.of(stand_in(tmp_path, dialect)).options("m", 8, values, bounded=False)
        assert " ".join(arguments(options)) == f"--model m --ctx-size 8 {expected} --no-repack"


@pytest.mark.parametrize(
    ("dialect", "device", "offloading"),
    [
        ("newer", "BLAS: MKL (0 MiB, 0 MiB free)", set()),
        ("older", "CUDA0: Card (8000 MiB, 700 MiB free)", {"gpu_layers", "cpu_moe_layers"}),
        (
            "newer",
            "Vulkan0: Card (a) (80 MiB, 0 MiB free)",
            {"gpu_layers", "cpu_moe_layers", "moe_cache_mib"},
        ),
    ],
)
def test_offloading_is_searched_only_with_a_gpu(tmp_path, dialect, device, offloading):
    model = convert(make_checkpoint(tmp_path / "model", "mixtral"))
    folder = stand_in(tmp_path, dialect, device)
    found = cli_json("run", model, "--runtime", "llama.cpp", "--runtime-path", folder, "--dry-run")
    searched = {name for name, knob in found["knobs"].items() if knob["searched"]}
    assert searched == {"threads", "flash_attn", "load_mode", "repack", "poll"} | offloading


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 1}

    def converted(kind):
        checkpoint = make_checkpoint(tmp_path_factory.mktemp("gguf") / "model", **sizes)
        return convert(checkpoint, lambda name: gguf.GGMLQuantizationType[kind])

    return {kind: converted(kind) for kind in ("F16", "Q4_0")}


def opened(model, folder, objective="speed", max_kl=None):
    return open_server(Job(str(model), folder, builtin_texts(), objective, 1024, None, max_kl, 1))


def searched_values(program):
    return {knob.name: knob.choices for knob in program.knobs if not knob.idle}


@pytest.mark.parametrize(
    ("features", "kind", "expected"),
    [
        ("SSE3 = 1 | AVX2 = 1 | OPENMP = 1 | REPACK = 1", "Q4_0", {"repack"}),
        ("SSE3 = 1 | AVX2 = 1 | REPACK = 1", "F16", {"poll"}),
        ("SSE3 = 1 | OPENMP = 1 | REPACK = 1", "Q4_0", set()),
        ("NEON = 1 | OPENMP = 0 | KLEIDIAI = 1", "F16", {"poll", "repack"}),
    ],
)
def test_a_knob_that_the_build_ignores_is_not_searched(models, tmp_path, features, kind, expected):
    program = opened(models[kind], stand_in(tmp_path, "newer", features=features))
    assert searched_values(program).keys() & {"poll", "repack"} == expected


def test_values_that_act_alike_are_searched_once_but_can_be_set(models, tmp_path):
    program = opened(models["F16"], stand_in(tmp_path, "newer"), "ttft")
    searched = searched_values(program)
    assert searched["flash_attn"] == ("auto", "off")
    assert searched["ubatch_size"] == (32, 64, 128, 256, 512)  # the prompt has 504 tokens
    assert "dio" not in searched["load_mode"]
    assert "batch_size" not in searched
    (loading,) = (knob for knob in program.knobs if knob.name == "load_mode")
    assert loading.narrowed("dio").default == "dio"


def test_a_lossy_cache_needs_a_budget(models, tmp_path):
    run = ["run", models["F16"], "--runtime", "llama.cpp", "--dry-run"]
    run += ["--runtime-path", stand_in(tmp_path, "newer"), "--set", "cache_type_k=f16,q8_0"]
    assert "is lossy, so it needs a --max-kl above 0" in refusal(*run)
    assert cli_json(*run, "--max-kl", 0.01)["knobs"]["cache_type_k"]["searched"] == ["f16", "q8_0"]


def test_without_a_budget_another_kernel_may_differ_only_by_rounding(models, tmp_path, monkeypatch):
    def made_up(self, values, bounds):
        moved = 0.01 * (values["repack"] == "off") + 0.1 * (values["flash_attn"] == "off")
        return [{0: 0.5 + moved, 1: 0.5 - moved}]

    monkeypatch.setattr(LlamaServer, "_distributions", made_up)
    program = opened(models["F16"], stand_in(tmp_path, "newer"))
    default = {knob.name: knob.default for knob in program.knobs}
    assert program.check(default, Bounds(60)).kl is None
    assert program.check(default | {"repack": "off"}, Bounds(60)).kl == pytest.approx(2e-4, 0.01)
    with pytest.raises(WrongAnswerError, match=r"of 0\.0204, over the 0\.005 of rounding"):
        program.check(default | {"flash_attn": "off"}, Bounds(60))


def test_an_older_build_lacks_a_load_mode_that_it_has_no_flags_for(tmp_path):
    assert not Dialect.of(stand_in(tmp_path, "older")).takes("load_mode", "mlock")


def test_a_small_batch_can_be_set_without_its_ubatch():
    assert allows({"batch_size": 256})
    assert not allows({"batch_size": 128, "ubatch_size": 256})


@pytest.fixture(scope="module")
def tuned_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tuned")


@pytest.fixture(scope="module")
def tuned(tuned_folder):
    knobs = ["--set", "hot_neuron_threshold=0.5", "--set", "threads=1", "--max-kl", 0]
    model = convert(make_checkpoint(tuned_folder / "model"))
    return cli_json("run", model, *knobs, "--time", "1s", "--out", tuned_folder)


def export(tuned, folder, model):
    (folder / "tuned.json").write_text(json.dumps(tuned | {"model": str(model)}))
    return cli_json(
        "export", folder, "--to", "llama.cpp", "--runtime-path", stand_in(folder, "newer")
    )


@pytest.mark.parametrize(
    ("name", "in_preset"),
    [("a b'c\"$HOME `d` 模型", True), ("a #b", False), ("a;b", False), ("a\nb", False)],
)
def test_a_path_survives_or_is_refused_by_the_format(tuned, tmp_path, name, in_preset):
    model = tmp_path / f"{name}.gguf"
    found, out = export(tuned, tmp_path, model), tmp_path / "llama.cpp"
    flags = ["--model", str(model), "--ctx-size", "2048", "--threads", "1", "--no-repack"]
    assert (found["command"][1:], found["carried"]) == (flags, ["threads"])
    assert found["dropped"]["cache_size"]
    script = ". ./llama.env; printenv LLAMA_ARG_MODEL LLAMA_ARG_REPACK"
    assert subprocess.check_output(["sh", "-c", script], cwd=out, text=True) == f"{model}\n0\n"
    assert (out / "preset.ini").exists() == in_preset
    assert any("No preset" in note for note in found["notes"]) != in_preset
    if in_preset:
        (preset := configparser.RawConfigParser()).read(out / "preset.ini", "utf-8")
        (section,) = preset.sections()
        assert (preset[section]["model"], preset[section]["repack"]) == (str(model), "false")


def test_the_printed_commands_survive_an_awkward_folder(tuned, tmp_path):
    (folder := tmp_path / "a b'c\"$HOME #模型").mkdir()
    found = export(tuned, folder, model := tmp_path / "m.gguf")
    (folder / "llama-server").write_text(
        '#!/bin/sh\necho "$LLAMA_ARG_MODEL"; cat "${2:-/dev/null}"'
    )
    lines = [note.partition(": ")[2] for note in found["notes"] if note.startswith("With the")]
    sourced, preset = (subprocess.check_output(["bash", "-c", one], text=True) for one in lines)
    assert (sourced, f"model = {model}\n" in preset) == (f"{model}\n", True)

    server = stand_in(folder, "older") / "llama-server"
    server.write_text(server.read_text().replace("--models-preset", "--another-flag"))
    again = cli_json("export", folder, "--to", "llama.cpp", "--runtime-path", folder)
    assert "preset.ini is left from before" in again["notes"][-1]


def test_a_chinese_path_survives_an_ascii_locale(tuned, tmp_path):
    """The store is packed, so that it stands in for the file at that path."""
    folder, knobs = tmp_path / "tuned", ("--set", "layout=packed", "--set", "threads=1")
    packed = cli_json("run", tuned["model"], *knobs, "--time", "1s", "--out", folder)
    (folder / "tuned.json").write_text(json.dumps(packed | {"model": "/模型.gguf"}))
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for name, file in (("llama.cpp", "llama.env"), ("env", "pinfer-tune.env")):
        cli("export", folder, "--to", name, "--runtime-path", stand_in(folder, "newer"), env=env)
        assert "MODEL='/模型.gguf'" in (folder / name / file).read_text("utf-8")


def test_a_gguf_that_is_here_must_hold_the_tuned_weights(tuned, tmp_path):
    assert export(tuned, tmp_path, tuned["model"])["carried"] == ["threads"]
    other = convert(make_checkpoint(tmp_path / "other", seed=1))
    (tmp_path / "tuned.json").write_text(json.dumps(tuned | {"model": str(other)}))
    assert "other weights" in refusal(
        "export", tmp_path, "--to", "llama.cpp", "--runtime-path", tmp_path
    )


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
YARN_KEYS = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("keys", "config", "cause"),
    [
        ({}, {"hidden_act": "relu"}, r"activation \(relu\)"),
        ({}, {"hidden_act": "gelu"}, "activation 'gelu'"),
        ({".hidden_activation": "gelu"}, {}, r"activation \(gelu\)"),
        ({"tokenizer.ggml.pre": "unknown"}, {"hidden_act": "relu"}, "activation"),
        ({".attention.sliding_window": 512}, {}, "sliding_window; use a --context of 512"),
        ({}, {"rope_scaling": YARN | {"factor": None}}, "null factor"),
        (YARN_KEYS, {"rope_scaling": YARN | {"attention_factor": 1}}, "attention_factor"),
        (YARN_KEYS | {".rope.scaling.yarn_truncate": False}, {}, "truncate"),
    ],
)
def test_a_gguf_that_llama_cpp_would_compute_wrongly_is_not_tuned(tmp_path, keys, config, cause):
    model = convert(make_checkpoint(tmp_path), edit=with_keys(keys))
    edit_config(tmp_path, **config)
    with pytest.raises(InputError, match=cause):
        opened(model, stand_in(tmp_path, "newer"))


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("gemma3", {".hidden_activation": "gelu"}),
        ("llama", {".rope.scaling.type": "longrope"}),
        ("llama", {".attention.sliding_window": 1024}),
        ("llama", YARN_KEYS | {".rope.scaling.yarn_beta_fast": 32.0}),
    ],
)
def test_any_other_gguf_is_tuned_even_if_our_engine_lacks_it(tmp_path, architecture, keys):
    model = convert(make_checkpoint(tmp_path), edit=with_keys(keys), architecture=architecture)
    assert "flash_attn" in searched_values(opened(model, stand_in(tmp_path, "newer")))


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("gguf", {"hidden_act": "relu"}, "its activation (relu)"),
        ("llama", {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 1}}, "YaRN's mscale"),
        ("mixtral", {"model_type": "olmoe", "norm_topk_prob": True}, "norm_topk_prob = True"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_wrongly_is_not_exported(
    tuned, tmp_path, kind, config, cause
):
    folder = make_checkpoint(tmp_path / "model", "llama" if kind == "gguf" else kind)
    model = convert(folder) if kind == "gguf" else folder
    edit_config(folder, **config)
    (tmp_path / "tuned.json").write_text(json.dumps(tuned | {"model": str(model)}))
    assert f"passes over {cause}" in refusal("export", tmp_path, "--to", "llama.cpp")


def test_the_store_speaks_for_a_model_that_is_gone(tuned, tmp_path):
    store = pack(make_checkpoint(tmp_path / "model", hidden_act="relu"), tmp_path / "stores")
    key = name_parts(store.folder) | {"folder": str(store.folder.parent)}
    (tmp_path / "tuned.json").write_text(json.dumps(tuned | {"model": "/gone", "store": key}))
    assert "its activation (relu)" in refusal("export", tmp_path, "--to", "llama.cpp")


def test_a_checkpoints_config_says_where_its_gguf_must_go(tuned, tmp_path):
    found = export(tuned, tmp_path, "example/model")
    assert f"put one at {found['command'][2]}." in " ".join(found["notes"])
    assert "not proven on llama.cpp" in found["notes"][0]


def test_a_gguf_from_the_hub_is_exported_by_its_path_in_the_cache(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    name = f"owner/repo@{'a' * 40}:model.gguf"
    assert "put one at" in " ".join(export(tuned, tmp_path, name)["notes"])
    (snapshot := tmp_path / "models--owner--repo/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "model.gguf").symlink_to(tuned["model"])
    assert export(tuned, tmp_path, name)["command"][2] == str(snapshot / "model.gguf")


def test_what_is_missing_is_named(llama, tmp_path):
    model, run = convert(make_checkpoint(tmp_path / "model")), ["run", "--runtime", "llama.cpp"]
    run += ["--runtime-path", tmp_path, "--out", tmp_path]
    assert "runs a GGUF file" in refusal(*run, llama)
    assert f"no program llama-server in {tmp_path}" in refusal(*run, model)
    stand_in(tmp_path, "older")
    assert "did you mean flash_attn?" in refusal(*run, model, "--set", "flashattn=on")
    assert "did you mean llama.cpp?" in refusal("run", model, "--runtime", "llamacpp")
    assert "llama-server failed (exit status 0)" in cli(*run, model, check=False).stderr


def test_the_divergence_of_the_likeliest_tokens_is_a_lower_bound():
    p, q = {0: 0.5, 1: 0.25, 2: 0.25}, {0: 0.25, 1: 0.25, 2: 0.5}
    assert divergence(p, q) == pytest.approx(0.25 * 0.693147)
    assert 0 < divergence({0: 0.5}, {0: 0.25, 2: 0.5}) < divergence(p, q)


def test_a_workload_adds_knobs_and_gives_each_slot_the_whole_context(models, tmp_path):
    workload = Workload("file", 200, 100, answer_tokens=16, longest_tokens=300, concurrency=2)
    folder = stand_in(tmp_path, "newer")
    job = Job(str(models["F16"]), folder, builtin_texts(), "speed", 1024, None, 0, 1)
    program = open_server(replace(job, workload=workload))
    searched = searched_values(program)
    assert (searched["parallel"], searched["ubatch_size"]) == (("auto", 1, 2), (32, 64, 128, 256))
    launches = (program.launch({"parallel": slots}).command[3:] for slots in ("auto", 1))
    assert list(map(" ".join, launches)) == ["--ctx-size 2048", "--ctx-size 1024 --parallel 1"]
    assert "parallel" not in {knob.name for knob in open_server(job).knobs}


@pytest.mark.parametrize(
    ("objective", "prompt", "checked"), [("speed", 0, 128), ("ttft", 0, 1024), ("ttft", 2000, 1024)]
)
def test_answers_are_checked_after_a_prompt_as_long_as_the_timed_one(
    tmp_path, monkeypatch, objective, prompt, checked
):
    model = convert(make_checkpoint(tmp_path / "model"), edit=with_keys({".context_length": 4096}))
    workload = Workload("file", prompt, 0, 16, 4096) if prompt else None
    job = Job(str(model), stand_in(tmp_path, "newer"), builtin_texts(), objective, 4096, None, 0, 1)
    program, asked = open_server(replace(job, workload=workload)), []

    def call(work):
        asked.append(work.args[-1])
        return Timing(1, 1, 1, 1, ended_early=False, prompts=None), 1, {0: 1}

    monkeypatch.setattr("pinfer_tune.system.worker.call", call)
    program.run({}, Bounds(60), confirming=False)
    assert asked == [checked]


def test_a_retry_is_timed_only_after_the_first_server_is_stopped(monkeypatch):
    events = []

    @contextmanager
    def serving(*_):
        child = SimpleNamespace(process=SimpleNamespace(poll=lambda: None), peak_rss_bytes=1)
        yield Connection(child, None, None, "", Api())
        events.append("stopped")

    def drive(connection, *_):
        events.append("driven")
        if "grammar" not in connection.api.fields:
            raise RunError("not UTF-8")
        return "timing"

    monkeypatch.setattr(client, "_serving", serving)
    monkeypatch.setattr(client, "drive", drive)
    for name in ("_tokens", "_next_token"):
        monkeypatch.setattr(client, name, lambda *_: None)
    assert client.time_server(None, None, Plan(None, ""), 8)[0] == "timing"
    assert events == ["driven", "stopped", "driven", "stopped"]


@pytest.fixture
def gated(models, tmp_path, monkeypatch):
    """Runs each side of a gate once, at a made-up speed. Gives what each ran, and its result."""
    folder, ran = stand_in(tmp_path, "newer"), []
    (folder / "ollama").touch(0o755)  # it is never run

    def run(self, values, *_, **__):
        ran.append((str(self.timed_workload), values))
        return RuntimeMeasured(
            tokens_per_s=1, peak_rss_bytes=1, time_to_first_token_s=1, request_latency_s=1
        )

    def config(name, context=1024, objective="speed", workload=None, **values):
        model = str(models["F16"])
        job = Job(model, folder, builtin_texts(), objective, context, None, 0, 1, workload=workload)
        program = registry.runtime(name).open(job)
        tuned = RuntimeTuned.model_construct(
            model=model,
            backend=name,
            runtime=SimpleNamespace(weights=None, program=program.path, own_description=False),
            budget=RuntimeBudget(memory_bytes=None, max_kl=0, context=context),
            params=Setting({knob.name: knob.default for knob in program.knobs} | values),
            search=SimpleNamespace(objective=objective, workload=workload),
        )
        return Config("", tuned)

    def gate(name, *sides):
        ran.clear()
        runs = _runtime_sides([config(name, **side) for side in sides], Reporter())
        return ran, [one(None, 60) for one in runs]

    monkeypatch.setattr(llama_dialect, "_ask", cache(llama_dialect._ask))  # each takes a process
    monkeypatch.setattr(llama_program, "build_of", lambda _: Build(frozenset()))
    monkeypatch.setattr(LlamaServer, "run", run)
    monkeypatch.setattr(DescribedServer, "run", run)
    return gate


TWO_CLIENTS = Workload("file", 500, 0, answer_tokens=16, longest_tokens=600, concurrency=2)


@pytest.mark.parametrize("name", ["llama.cpp", "ollama"])
@pytest.mark.parametrize("usual", [{"workload": TWO_CLIENTS}, {"objective": "ttft"}])
def test_a_gates_candidate_cannot_pass_by_doing_less_work(gated, name, usual):
    short = usual | {"context": 512}
    with pytest.raises(InputError, match="candidate: its context of 512 is too short"):
        gated(name, usual, short)
    (baseline, candidate), _ = gated(name, short, usual)
    assert baseline[0] == candidate[0]


def test_a_gate_times_both_sides_on_the_baselines_clients_and_objective(gated):
    several = {"workload": TWO_CLIENTS, "objective": "latency", "parallel": 2}
    for sides, benchmark, slots in (
        ((several, {}), "request", [2, "auto"]),
        (({}, several), "decode", [None, 2]),
    ):
        ran, results = gated("llama.cpp", *sides)
        assert [list(one) for one in results] == [[benchmark]] * 2
        assert [values.get("parallel") for _, values in ran] == slots
        assert ran[0][0] == ran[1][0]


def test_a_gates_candidate_fails_if_it_adds_a_loss_that_is_not_measured(gated):
    def failure(*sides):
        return gated("ollama", *sides)[1][1]["decode"].quality_failure

    lossy = {"kv_cache_type": "q4_0"}
    assert failure({}, lossy) == "the loss of quality from kv_cache_type=q4_0 is not measured"
    assert (failure(lossy, lossy), failure(lossy, {})) == (None, None)
