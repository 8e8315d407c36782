"""The exporter `powerinfer`, against a separate reader of its files and our own engine."""

import itertools
import json
import os
import subprocess
from dataclasses import replace
from functools import partial
from importlib.resources import files

import numpy as np
import pytest
from pinfer_tune.plugins.huggingface.config import architecture
from pinfer_tune.plugins.powerinfer import gpu_index
from pinfer_tune.plugins.powerinfer.describe import describe
from pinfer_tune.plugins.powerinfer.export import INDEX_FILE, MODEL_FILE, export
from pinfer_tune.plugins.powerinfer.vocabulary import vocabulary
from powerinfer_reader import read, run
from relu_models import LAYERS, NEURONS, SPACE, VOCAB, opt, relu_llama
from safetensors.numpy import save_file
from support import all_outputs, cli, cli_json, edit_config, engine_for, make_checkpoint, pack

from pinfer_tune.deploy.hot_set import hot_neurons
from pinfer_tune.deploy.load import tuned_store
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.profile import Profile
from pinfer_tune.engine.trace import Trace
from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.results.exporting import ExportJob
from pinfer_tune.results.tuned import find_tuned
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.quoting import shell_line

CONTEXT, MAX_KL, WIDTH, VRAM_BYTES = 64, 0.01, 1280, 2 << 20
F16, Q4_0, Q8_0 = 1, 2, 8
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # on a busy machine, more only wait for each other


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """On a store whose neurons are reordered, so that the export must put them back."""
    root = tmp_path_factory.mktemp("powerinfer")
    model, out = relu_llama(root / 'it\'s a "模型" $HOME #1'), root / "tuned"
    knobs = ("selector=gate_first", "order=frequency", "hot_neuron_threshold=0.5", "threads=1")
    setup = ["--quant", "f16", "--context", CONTEXT, "--max-kl", MAX_KL, "--time", "1s"]
    cli("run", model, *setup, "--out", out, *(part for k in knobs for part in ("--set", k)))
    return out


@pytest.fixture(scope="module")
def exported(tuned):
    out = tuned.parent / "导出 'a' \"b\" $PATH #c\nd"
    options = ["--to", "powerinfer", "--vram", VRAM_BYTES, "--out", out]
    return out, cli_json("export", tuned, *options, env=os.environ | ONE_THREAD)


@pytest.fixture
def job_for(tuned, tmp_path):
    """Gives the store and the job of another model, as if it had been tuned like the first."""

    def job_for(model, quant="f16", record="neuron", max_kl=0.0, **knobs):
        store, config = pack(model, tmp_path / "stores", quant, record), find_tuned(str(tuned))[0]
        shape, path = store.architecture, tmp_path / config.profile
        text = builtin_texts().evaluation
        tokens = store.load_tokenizer().encode(text)[: 2 * CONTEXT] if shape.transformer else []
        counts = np.ones(
            (len(shape.layers), shape.main_ffn.experts, shape.main_ffn.neurons), np.uint32
        )
        Profile(path).write(store.manifest.weights, counts, Trace(1, counts, counts), tokens)
        key = {"weights": store.manifest.weights, "quant": quant, "record": record}
        changes = {
            "model": str(model),
            "store": config.store.model_copy(update=key | {"order": "original"}),
            "budget": config.budget.model_copy(update={"max_kl": max_kl}),
            "params": config.params.model_copy(update=knobs),
        }
        config = config.model_copy(update=changes)
        hot_set = partial(hot_neurons, store, path, config.params)
        return store, ExportJob(config, tmp_path, None, hot_set, tmp_path, store.folder.parent)

    return job_for


def model_of(made):
    return read(b"".join(made.files[MODEL_FILE]))


def compared(model, store, profile):
    """The KL from our engine on the held-out text, and the neurons that were computed."""
    tokens = Profile(profile).evaluation()[:512]
    ours = all_outputs(engine_for(store, context=CONTEXT, threads=1), tokens, CONTEXT)
    runs = [run(*model[:2], tokens[at : at + CONTEXT]) for at in range(0, len(tokens), CONTEXT)]
    theirs, masks = zip(*runs, strict=True)
    return np.mean(list(map(kl_divergence, ours, np.vstack(theirs)))), np.hstack(masks)


def profile_counts(tuned):
    with np.load(next(tuned.glob("profile-*.npz"))) as profile:
        return np.pad(
            profile["counts"].reshape(LAYERS, NEURONS).astype(int), ((0, 0), (0, WIDTH - NEURONS))
        )


def solved(counts, capacity):
    """Each layer's ids: a group at a time goes to the layer that gains most by it."""
    left = [sorted(range(len(row)), key=lambda n: -row[n]) for row in counts]
    taken = [[] for _ in counts]
    for _ in range(capacity // 256):
        layers = [layer for layer in range(len(counts)) if left[layer]] or [0]
        best = max(layers, key=lambda layer: counts[layer][left[layer][:256]].sum())
        taken[best], left[best] = taken[best] + left[best][:256], left[best][256:]
    return [sorted(ids) for ids in taken]


def check_index(data, counts, capacity):
    keys, tensors, stored = read(data)
    assert keys["general.architecture"] == "generic.gpu_index"
    assert keys["generic.gpu_index.block_count"] == len(counts)
    parts = ("gpu_idx", "gpu_bucket")
    assert list(tensors) == [f"blk.{n}.{part}" for n in range(len(counts)) for part in parts]
    assert {kind for kind, _ in stored.values()} == {18}
    for layer, ids in enumerate(solved(counts, capacity)):
        assert tensors[f"blk.{layer}.gpu_bucket"].tolist() == ids
        flags = np.isin(range(counts.shape[1]), ids).astype(int)
        assert tensors[f"blk.{layer}.gpu_idx"].tolist() == flags.tolist()
    return keys["split.vram_capacity"]


@pytest.mark.parametrize("capacity", [0, 255, 9000, 10**6])
def test_the_index_of_32_layers_is_that_of_a_naive_solver(capacity):
    rng = np.random.default_rng(0)
    counts = (rng.pareto(2, (32, 1024)) * rng.uniform(0, 1e4, (32, 1))).astype(np.int64)
    data = gpu_index.index_file(gpu_index.choose(counts, capacity), 5 << 32)
    assert check_index(data, counts, capacity) == 5 << 32


def test_no_other_split_covers_more_activations():
    counts = (np.random.default_rng(1).pareto(1, (3, 1024)) * 100).astype(np.int64)
    ranked = -np.sort(-counts)
    splits = (split for split in itertools.product(range(5), repeat=3) if sum(split) == 5)
    best = max(sum(ranked[i, : 256 * n].sum() for i, n in enumerate(split)) for split in splits)
    assert counts[gpu_index.choose(counts, 5 * 256)].sum() == best


def test_the_index_fills_the_vram_that_the_rest_leaves(tuned, exported):
    out, printed = exported
    _, tensors, stored = read((out / MODEL_FILE).read_bytes())
    by_neuron = ("ffn_gate", "ffn_up", "ffn_down")
    dense = sum(s for n, (_, s) in stored.items() if not any(map(n.count, [*by_neuron, "embd"])))
    kv_cache = 2 * 2 * LAYERS * CONTEXT * len(tensors["blk.0.attn_k.weight"])
    neuron_bytes = sum(tensors[n][0].nbytes for n in tensors if any(map(n.count, by_neuron))) // 3
    capacity = (VRAM_BYTES - dense - kv_cache) // neuron_bytes // 256 * 256
    assert 0 < capacity < LAYERS * NEURONS
    needed = check_index((out / INDEX_FILE).read_bytes(), profile_counts(tuned), capacity)
    assert needed == capacity * neuron_bytes
    assert printed["measured"]["gpu_neurons"] == capacity


def test_the_command_and_the_files_survive_an_awkward_folder(exported):
    out, printed = exported
    flags = dict(zip(printed["command"][1::2], printed["command"][2::2], strict=True))
    assert flags["-m"] == str(out / MODEL_FILE)
    pasted = ["bash", "-c", f"printf '%s\\0' {shell_line(printed['command'])}"]
    assert os.fsdecode(subprocess.check_output(pasted)).split("\0")[:-1] == printed["command"]
    assert (flags["-c"], float(flags["--vram-budget"]) * 2**30) == (str(CONTEXT), VRAM_BYTES)
    assert (flags["-t"], "threads" in printed["dropped"]) == ("2", True)  # 1 stops a GPU build
    assert sorted(printed["files"]) == sorted(str(p) for p in out.rglob("*") if p.is_file())
    assert any("unquoted" in note for note in printed["notes"])


def test_the_stated_kl_of_a_llama_is_that_of_its_file(tuned, exported):
    (out, printed), config = exported, find_tuned(str(tuned))[0]
    model, store = read((out / MODEL_FILE).read_bytes()), tuned_store(config, None, Reporter())
    kl, masks = compared(model, store, tuned / config.profile)
    assert MAX_KL / 100 < kl <= MAX_KL
    assert printed["measured"]["kl"] == pytest.approx(kl, rel=0.05)
    assert printed["measured"]["skipped"] == pytest.approx(1 - masks[..., :NEURONS].mean(), 0.01)
    assert printed["measured"]["skipped"] > 0.6
    assert not masks[..., NEURONS:].any()


@pytest.mark.parametrize(("make", "quant"), [(opt, "f16"), (relu_llama, "q4_0")])
def test_predictors_spare_the_exempt_layers_and_keep_the_budget(job_for, tmp_path, make, quant):
    model = make(tmp_path / "model")
    store, job = job_for(model, quant, max_kl=MAX_KL, force_full_precision_layers=(-1,))
    made = export(job)
    kl, masks = compared(model_of(made), store, tmp_path / job.tuned.profile)
    assert made.measured["kl"] <= MAX_KL
    assert made.measured["kl"] == pytest.approx(kl, rel=0.1, abs=0 if quant == "f16" else 1e-3)
    assert masks[:-1].mean() < 0.4
    assert masks[-1, :, :NEURONS].all()


def bamboo(folder):
    rope = {"type": "linear", "factor": 4}
    relu_llama(folder, intermediate_size=150, tie_word_embeddings=True, rope_scaling=rope)
    edit_config(folder, model_type="bamboo")
    return folder


@pytest.mark.parametrize(
    ("make", "quant", "record", "types", "tolerance"),
    [
        (relu_llama, "f16", "tile", (F16, F16), 1e-5),
        (opt, "f16", "neuron", (F16, F16), 1e-5),
        (bamboo, "f16", "tile", (F16, F16), 1e-5),
        (opt, "q8_0", "neuron", (Q8_0, F16), 1e-3),  # our engine rounds activations too
        (relu_llama, "q4_0", "neuron", (Q4_0, Q4_0), 1e-3),
        (relu_llama, "q4_0", "tile", (Q4_0, F16), 1e-3),
    ],
)
def test_a_lossless_export_gives_our_logits(
    job_for, tmp_path, make, quant, record, types, tolerance
):
    store, job = job_for(make(tmp_path / "model"), quant, record)
    keys, tensors, stored = model = model_of(made := export(job))
    kl, masks = compared(model, store, tmp_path / job.tuned.profile)
    assert kl < tolerance
    assert masks[..., : store.architecture.main_ffn.neurons].all()
    assert (stored["blk.0.ffn_up.weight"][0], stored["blk.0.ffn_down_t.weight"][0]) == types
    width = keys[f"{keys['general.architecture']}.feed_forward_length"]
    assert width == len(tensors["blk.0.fc2.weight"]) == (1024 if make is bamboo else WIDTH)
    assert make is not opt or len(tensors["position_embd.weight"]) == 2050
    assert INDEX_FILE not in made.files
    assert not any("over the budget" in note for note in made.notes)


def test_too_little_vram_gives_an_empty_index_and_a_warning(job_for, tmp_path):
    made = export(replace(job_for(relu_llama(tmp_path / "model"))[1], vram_bytes=1000))
    assert len(model_of(made)[1]) == 3 + 11 * LAYERS
    assert check_index(made.files[INDEX_FILE], np.ones((LAYERS, WIDTH)), 0) == 0
    assert any("no neuron fits" in note for note in made.notes)


def replay(folder, neurons):
    folder.mkdir()
    info = {"schema_version": 1, "model": "m", "layers": ["mlp"], "hidden": 8, "neurons": neurons}
    info |= {"activation": "relu", "gated": False, "biased": False, "tokens": 96}
    (folder / "replay.json").write_text(json.dumps(info))
    up, down, inputs = (np.ones(s, np.float16) for s in ((neurons, 8), (8, neurons), (96, 8)))
    save_file({"up": up, "down": down}, folder / "layer-0.safetensors")
    save_file({"inputs": inputs}, folder / "inputs.safetensors")
    return folder


def test_a_replay_gets_an_index_without_a_model(job_for, tmp_path):
    made = export(replace(job_for(replay(tmp_path / "a", 1024))[1], vram_bytes=600 * 32))
    assert ([*made.files], made.command) == ([INDEX_FILE, "activation/activation_0.pt"], ())
    assert check_index(made.files[INDEX_FILE], np.ones((1, 1024)), 600) == 512 * 32
    with pytest.raises(InputError, match="groups of 256"):
        export(job_for(replay(tmp_path / "b", 300))[1])


def test_an_index_left_by_an_earlier_export_gets_a_warning(job_for, tmp_path):
    (tmp_path / INDEX_FILE).touch()
    assert "left from before" in " ".join(export(job_for(replay(tmp_path / "a", 256))[1]).notes)


def test_fatrelu_is_refused_where_a_plain_relu_passes_the_budget(job_for, tmp_path):
    model = relu_llama(tmp_path / "model", hidden_act="fatrelu", hidden_act_param=0.5)
    with pytest.raises(InputError, match="no FATReLU"):
        export(job_for(model)[1])


def test_the_text_is_the_one_given(job_for, tmp_path):
    job, text = job_for(relu_llama(tmp_path / "model"))[1], tmp_path / "text"
    text.write_text("Too few words. " * 3)
    with pytest.raises(InputError, match="the text is too short"):
        export(replace(job, text=text))
    text.write_text(files("pinfer_tune.deploy").joinpath("calibration.txt").read_text("utf-8"))
    made = export(replace(job, text=text))
    assert model_of(made)
    assert "on 512 held-out tokens" in made.notes[0]  # the profile has 128


def test_a_refusal_reaches_the_user_and_writes_nothing(job_for, llama, tmp_path):
    job = job_for(llama)[1]
    (tmp_path / "tuned.json").write_text(job.tuned.model_dump_json())
    options = ["--to", "powerinfer", "--store-dir", job.store_dir]
    result = cli("export", tmp_path, *options, check=False)
    assert (result.returncode, "here silu" in result.stderr) == (2, True)
    assert not (tmp_path / "powerinfer").exists()


CONFIG = {
    "model_type": "llama",
    "hidden_act": "relu",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 300,
}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "silu"}, "here silu"),
        ({"model_type": "mixtral"}, "mixture of experts"),
        ({"attention_bias": True}, "no biases"),
        ({"model_type": "qwen3", "head_dim": 16, "num_key_value_heads": 8}, "queries and keys"),
        ({"model_type": "granite", "residual_multiplier": 0.5}, "cannot scale"),
        ({"model_type": "granite"}, "scales attention"),
        ({"head_dim": 32}, "8 of 32 are not 128"),
        ({"hidden_size": 36, "num_attention_heads": 2}, "multiple of 8"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "RoPE"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "RoPE"),
        ({"model_type": "opt", "tie_word_embeddings": False}, "has its own"),
        ({"model_type": "opt", "max_position_embeddings": 4096}, "2048 positions"),
    ],
)
def test_a_model_that_it_would_compute_wrongly_is_refused(changes, reason):
    with pytest.raises(InputError, match=reason):
        describe(architecture(CONFIG | changes), context=4096)


def test_sentence_piece_scores_follow_the_merges(exported):
    keys = read((exported[0] / MODEL_FILE).read_bytes())[0]
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    tokens, kinds = own["tokens"], dict(zip(own["tokens"], own["token_type"], strict=True))
    assert (own["model"], own["bos_token_id"], own["eos_token_id"]) == ("llama", 1, 2)
    assert len(set(tokens)) == VOCAB
    assert [kinds[t] for t in ("the", "<unk>", "<s>", tokens[-1], "<0x0A>")] == [1, 2, 3, 5, 6]
    best = sorted(tokens, key=lambda token: -own["scores"][tokens.index(token)])
    assert best[:4] == ["th", "the", f"{SPACE}the", "in"]


def test_a_byte_level_tokenizer_keeps_its_merges_and_names_its_opening(tmp_path):
    found = vocabulary(pack(opt(tmp_path / "model"), tmp_path))
    assert found.values["tokenizer.ggml.model"] == "gpt2"
    assert found.values["tokenizer.ggml.merges"][:2] == ["t h", "th e"]
    assert found.opening == "</s>"


@pytest.mark.parametrize(
    ("make", "change", "reason"),
    [
        (make_checkpoint, lambda t: t.update(normalizer={"type": "NFC"}), "NFC"),
        (make_checkpoint, lambda t: t["pre_tokenizer"].update(add_prefix_space=True), "ByteLevel"),
        (make_checkpoint, lambda t: t["model"].update(ignore_merges=True), "ignore_merges"),
        (
            make_checkpoint,
            lambda t: t["model"].update(type="WordLevel", unk_token="a"),
            "WordLevel",
        ),
        (relu_llama, lambda t: t.update(post_processor=None), "begins every text"),
        (relu_llama, lambda t: t["model"]["vocab"].pop("<0x0A>"), "every byte"),
        (relu_llama, lambda t: t["model"]["vocab"].update({"a\0": 300}), "NUL"),
    ],
)
def test_a_tokenizer_that_it_lacks_is_refused(tmp_path, make, change, reason):
    path = make(tmp_path / "model") / "tokenizer.json"
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=reason):
        vocabulary(pack(path.parent, tmp_path))
