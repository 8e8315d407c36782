"""Small random checkpoints, and ways to run the product as a user would."""

import json
import os
import re
import subprocess
import sys
import time
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.measure.checking import relative_error  # noqa: F401  # for the tests
from pinfer_tune.measure.quality import outputs
from pinfer_tune.store.in_place import ensure_in_place
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.system.progress import Reporter

END = 256  # the stop token; the others are bytes
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[bot]"
OWN_KEYS = {
    "gemma3_text": {"sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9},
    "qwen2_moe": {  # a dense layer between two routed ones
        "num_experts": 5,
        "moe_intermediate_size": 70,
        "shared_expert_intermediate_size": 45,
        "mlp_only_layers": [1],
        "qkv_bias": False,
    },
}
COMMAND = [sys.executable, "-P", "-m", "pinfer_tune"]


def need(condition, reason):
    """Skips where the machine lacks something. In CI, it must not."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "eos_token": {"content": "<end>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _shapes(c):
    hidden, neurons, experts = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]
    queries, keys = (c["head_dim"] * c[f"num_{k}_heads"] for k in ("attention", "key_value"))
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    inward, outward = (neurons, hidden), (hidden, neurons)
    if c["model_type"] == "gemma3_text":
        layer |= {f"{when}_feedforward_layernorm": (hidden,) for when in ("pre", "post")}
        layer |= {f"self_attn.{part}_norm": (c["head_dim"],) for part in "qk"}
    if c["model_type"] in ("llama", "gemma3_text", "qwen2_moe"):
        layer |= {"mlp.gate_proj": inward, "mlp.up_proj": inward, "mlp.down_proj": outward}
    elif c["model_type"] == "mixtral":
        layer["block_sparse_moe.gate"] = (experts, hidden)
        for e in range(experts):
            for name, shape in (("w1", inward), ("w2", outward), ("w3", inward)):
                layer[f"block_sparse_moe.experts.{e}.{name}"] = shape
    else:
        layer["block_sparse_moe.router.layer"] = (experts, hidden)
        layer["block_sparse_moe.input_linear"] = (experts, 2 * neurons, hidden)
        layer["block_sparse_moe.output_linear"] = (experts, *outward)
    shapes = {"model.embed_tokens": (c["vocab_size"], hidden), "model.norm": (hidden,)}
    if not c["tie_word_embeddings"]:
        shapes["lm_head"] = (c["vocab_size"], hidden)
    for index in range(c["num_hidden_layers"]):
        routed = c["model_type"] == "qwen2_moe" and index not in c["mlp_only_layers"]
        own = _with_shared_expert(c, layer) if routed else layer
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    return shapes


def _with_shared_expert(c, dense_layer):
    hidden, experts = c["hidden_size"], c["num_experts"]
    layer = {name: shape for name, shape in dense_layer.items() if "mlp" not in name}
    layer |= {"mlp.gate": (experts, hidden), "mlp.shared_expert_gate": (1, hidden)}
    widths = {f"experts.{e}": c["moe_intermediate_size"] for e in range(experts)}
    for name, width in (widths | {"shared_expert": c["shared_expert_intermediate_size"]}).items():
        layer |= {f"mlp.{name}.{part}_proj": (width, hidden) for part in ("gate", "up")}
        layer[f"mlp.{name}.down_proj"] = (hidden, width)
    return layer


def make_checkpoint(folder, kind="llama", *, seed=0, shards=1, edit=None, **overrides):
    """By default no size is a multiple of a block or a panel. `edit` may change the tensors."""
    config = (
        {
            "model_type": kind,
            "hidden_size": 76,
            "intermediate_size": 150,
            "num_hidden_layers": 3,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "head_dim": 12,
            "vocab_size": 259,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "attention_multiplier": 0.3,
            "tie_word_embeddings": False,
            "eos_token_id": END,
        }
        | OWN_KEYS.get(kind, {})
        | overrides
    )
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in _shapes(config).items():
        noise = rng.random(shape, np.float32) * 2 - 1
        values = 1 + noise / 4 if len(shape) == 1 else noise * (3 / shape[-1]) ** 0.5
        tensors[f"{name}.weight"] = values.astype(np.float16)
    if edit:
        edit(tensors)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def pack(model, root, quant="f16", record="tile"):
    reader = registry.reader(str(model))
    description = reader.describe(str(model))
    own = description.own_quants if quant == "own" else {}
    packing = Packing(description.architecture, quant, record, own_quants=own)
    return ensure_store(root, description, reader.weights(description), packing, Reporter())


def in_place(model, root):
    reader = registry.reader(str(model))
    description = reader.describe(str(model))
    own = {"own_quants": description.own_quants, "in_place": True}
    packing = Packing(description.architecture, "own", "tile", **own)
    return ensure_in_place(root, description, reader.weights(description), packing)


def make_params(**knobs):
    pinned = {"cluster_size": 32, "cache_size": 0, "hot_neuron_threshold": 1, "prefetch_depth": 0}
    return Params(**pinned | {"threads": 2, "selector": "dense"} | knobs)


def engine_for(store, backend="native", context=64, profile=None, calibration=None, **knobs):
    params = make_params(**{"selector": store.architecture.selectors[-1]} | knobs)
    return open_engine(EngineSpec(store.folder, profile, backend, context, params, calibration))


def all_outputs(engine, tokens, step=1):
    """A step of 1 decodes, and a larger one reads a prompt in chunks of that size."""
    whole, engine.chunk_size = engine.chunk_size, min(step, engine.chunk_size)
    found = [one.copy() for one in outputs(engine, tokens, "decode" if step == 1 else "prefill")]
    engine.chunk_size = whole
    return np.array(found)


def snapshot_of(sequence):
    history = sequence.history
    return replace(history, tokens=history.tokens[:]), [part.copy() for part in sequence.contents()]


def restore(sequence, snapshot):
    sequence.restore(snapshot[0])
    for view, saved in zip(sequence.contents(to_fill=True), snapshot[1], strict=True):
        view[:] = saved


def cli(*args, check=True, **options):
    command = [*COMMAND, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def run_pytest(folder, source, *options):
    """pytest-benchmark would turn itself off if it saw that we are a worker of pytest-xdist."""
    (folder / "test_a.py").write_text(source)
    command = [sys.executable, "-P", "-m", "pytest", *options]
    env = os.environ | {"PYTEST_XDIST_WORKER": ""}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def cli_json(*args, **options):
    return json.loads(cli(*args, "--json", **options).stdout)


def refusal(*args, **options):
    """The one line that bad input gets."""
    result = cli(*args, check=False, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def started(*args, **options):
    command = [*COMMAND, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def wait_until(condition, timeout_s=400):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def install_plugin(folder, name, source):
    """Returns an environment in which the plugin is installed."""
    (folder / f"{name}.py").write_text(source)
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[pinfer_tune]\n{name} = {name}\n")
    return os.environ | {"PYTHONPATH": str(folder)}


def streaming_setup(model, spare_mib, *options):
    """Lossless, in a budget of the minimum and a little more."""
    setup = [model, "--quant", "f16", "--context", 128, "--max-kl", 0, *options]
    minimum = int(re.search(r"(\d+) MiB$", refusal("bench", *setup, "--memory", "1M"))[1])
    return [*setup, "--memory", f"{minimum + spare_mib} MiB"]


def stored_trials(url):
    """Each study's, as Optuna itself reads them."""
    import optuna

    storage = optuna.storages.RDBStorage(url)
    try:
        return [storage.get_all_trials(study._study_id) for study in storage.get_all_studies()]
    finally:
        storage.remove_session()
        storage.engine.dispose()


def finished(trials):
    return {t.number: (t.params, t.value) for t in trials if t.state.name in ("COMPLETE", "PRUNED")}


@dataclass(frozen=True)
class Usage:
    output: dict
    peak_rss_bytes: int
    storage_read_bytes: int


# A child's peak starts from that of its parent, so a small process stands between pytest and it.
_WATCHER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss * 1024, usage.ru_inblock * 512, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def watched(*args):
    """Runs a command with --json, and asks the kernel what it used."""
    need(sys.platform == "linux", "reads Linux's resource usage")
    command = [sys.executable, "-c", _WATCHER, *COMMAND, *map(str, args), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return Usage(json.loads(result.stdout), *map(int, result.stderr.split()[-2:]))


def weight_files(stores):
    """A store's checksums, a thousandth of it, are meant to be read through the page cache."""
    return [path for name in ("records.bin", "tensors.bin") for path in stores.glob(f"*/{name}")]


def page_cache_bytes(*paths):
    """How much of the files is in the page cache."""
    command = ["fincore", "--bytes", "--noheadings", "--output", "RES", *map(str, paths)]
    try:
        return sum(map(int, subprocess.check_output(command).split()))
    except FileNotFoundError:
        return need(False, "needs fincore, from util-linux")


def with_sample_types(name):
    """A backend that declares a type for each shape of block. test_weight_types.py has all."""
    backend = copy(registry.installed(name))
    quants = ("f16", "q8_0", "q4_0", "bf16", "q4_k", "nvfp4", "mxfp4")
    backend.capabilities = replace(backend.capabilities, quants=quants)
    return backend
