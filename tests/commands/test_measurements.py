"""The measuring commands report figures that hang together. Their speeds are not tested."""

import json
import os

import pytest
from support import cli, cli_json, make_checkpoint, refusal

from pinfer_tune.measure.device import available_memory
from pinfer_tune.system.cores import preferred_processors, usable_cores
from pinfer_tune.system.units import MIB


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def test_a_containers_limits_bound_cores_and_memory(tmp_path):
    write_files(
        tmp_path,
        {
            "proc/self/cgroup": "0::/outer/inner",
            "sys/fs/cgroup/outer/inner/cpu.max": "max 100000",
            "sys/fs/cgroup/outer/inner/memory.max": "max",
            "sys/fs/cgroup/outer/cpu.max": "150000 100000",
            "sys/fs/cgroup/outer/memory.max": 100 * MIB,
            "sys/fs/cgroup/outer/memory.stat": f"anon {30 * MIB}\nfile {60 * MIB}",
        },
    )
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (1, 70 * MIB)


@pytest.mark.parametrize(
    ("inner", "outer", "free_mib"),
    [(60, "max", 50), ("max", 60, 30), (200, 200, 70), (5, "max", 0)],
)
def test_memory_high_bounds_memory_in_a_group_and_its_ancestors(tmp_path, inner, outer, free_mib):
    write_files(
        tmp_path,
        {
            "proc/self/cgroup": "0::/outer/inner",
            "sys/fs/cgroup/outer/inner/memory.max": "max",
            "sys/fs/cgroup/outer/inner/memory.high": inner if inner == "max" else inner * MIB,
            "sys/fs/cgroup/outer/inner/memory.stat": f"anon {10 * MIB}",
            "sys/fs/cgroup/outer/memory.max": 100 * MIB,
            "sys/fs/cgroup/outer/memory.high": outer if outer == "max" else outer * MIB,
            "sys/fs/cgroup/outer/memory.stat": f"anon {30 * MIB}",
        },
    )
    assert available_memory(tmp_path) == free_mib * MIB


def test_threads_go_to_the_biggest_allowed_cores_that_can_hold_them(tmp_path, monkeypatch):
    capacities = [300, 300, 300, 300, 800, 800, 800, 1024]
    write_files(
        tmp_path / "sys/devices/system/cpu",
        {f"cpu{n}/cpu_capacity": c for n, c in enumerate(capacities)},
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 5, 6, 7}, raising=False)
    assert usable_cores(tmp_path) == 5
    assert [preferred_processors(n, tmp_path) for n in (1, 3, 4)] == [[7], [5, 6, 7], None]


def test_bench_accounts_for_its_time_and_its_trace_for_its_bytes(tmp_path):
    knobs = ("hot_neuron_threshold=0", "cache_size=200K", "prefetch_depth=1")
    args = [part for knob in knobs for part in ("--set", knob)]
    model = make_checkpoint(tmp_path / "model", "mixtral", tie_word_embeddings=True)
    args += ["--context", 256]  # a longer one would lend the cache room for every expert
    bench = cli_json("bench", model, *args, "--tokens", 12, "--trace", tmp_path / "trace.json")
    split = bench["time_split"]
    assert min(split.values()) > 0
    assert split["python"] < split["overhead"]
    assert 0 < bench["prefetch_precision"] < 1
    assert bench["latency_p50_s"] <= 2 / bench["tokens_per_s"]
    assert bench["latency_p99_s"] is None  # test_sample_sizes.py has enough tokens for one
    assert bench["time_to_first_token_s"] > bench["prompt_tokens"] / bench["prefill_tokens_per_s"]

    spans = [
        e
        for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if e["ph"] == "X"
    ]
    tokens = [span for span in spans if span["name"] == "token"]
    reads = [span for span in spans if span["name"] in ("read", "prefetch")]
    assert len(tokens) == 12
    assert {read["name"] for read in reads} == {"read", "prefetch"}
    assert all(read["tid"] != tokens[0]["tid"] for read in reads)
    assert sum(read["args"]["bytes"] for read in reads) == pytest.approx(
        12 * bench["read_bytes_per_token"]
    )
    for head, token in zip((span for span in spans if span["name"] == "head"), tokens, strict=True):
        assert token["ts"] < head["ts"] < token["ts"] + token["dur"]


def test_bench_leaves_out_the_split_that_a_backend_cannot_report(llama):
    bench = cli_json("bench", llama, "--backend", "reference", "--tokens", 3)
    assert bench["time_split"] == {
        "compute": None,
        "storage_wait": 0,
        "overhead": None,
        "python": None,
    }
    assert bench["prefetch_precision"] is None


def test_kernels_covers_each_backend_and_precision():
    args = ("kernels", "--hidden", 256, "--neurons", 1024, "--memory", "8M", "--time", 0)
    found = cli_json(*args)
    assert found["label"] == "synthetic"
    assert len({(row["backend"], row["quant"]) for row in found["kernels"]}) == 6
    for row in found["kernels"]:
        assert row["share"]["ratio"] == pytest.approx(
            row["bytes_per_s"] / row["bandwidth_bytes_per_s"]
        )
        assert (row["over_dense"] is None) == (row["density"] == 1)
    assert "Synthetic layers" in cli(*args, "--backend", "native", "--quant", "q4_0").stdout
    assert "one layer needs --memory 258MiB" in refusal("kernels", "--memory", "8M")


def test_devices_measures_storage_by_size_and_depth_and_leaves_no_file(tmp_path):
    found = cli_json("devices", "--store-dir", tmp_path)
    speeds = {
        (r["read_bytes"], r["depth"]): r["bytes_per_s"] for r in found["storage"]["random_reads"]
    }
    assert len(speeds) == 15
    assert min(found["memory_bytes_per_s"], *speeds.values()) > 0
    assert list(tmp_path.iterdir()) == []
