"""Packing on several threads, and taking it up again after it was cut off."""

import errno
import os
import shutil
import threading
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from support import cli, cli_json, make_checkpoint, refusal

from pinfer_tune import InputError
from pinfer_tune.hooks import registry
from pinfer_tune.model.weight_types import WEIGHT_TYPES, dequantise
from pinfer_tune.store import catalog, threads
from pinfer_tune.store.conversion import Packer, _surely_in_range
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.store.writing import in_whole_pages
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB

FILES = ("records.bin", "tensors.bin", "checksums.bin", "store.json")


@pytest.fixture(autouse=True)
def small_slabs_on_four_cores(monkeypatch):
    monkeypatch.setattr("pinfer_tune.store.conversion._SLAB_VALUES", 64 * 76)
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has a dense layer between two routed ones, and no record ends on a page."""
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen2_moe")


class Watched:
    """Weights that call `on_read` with the number of each read."""

    def __init__(self, weights, on_read, thread_safe=True):
        self.identity, self.thread_safe = weights.identity, thread_safe
        self.file_states = weights.file_states
        self._weights, self._on_read, self._numbers = weights, on_read, count()

    def read(self, *window):
        self._on_read(next(self._numbers))
        return self._weights.read(*window)


def opened(model, quant="q4_0", record="tile"):
    reader = registry.reader(str(model))
    description = reader.describe(str(model))
    own = description.own_quants if quant == "own" else {}
    packing = Packing(description.architecture, quant, record, own_quants=own)
    return description, reader.weights(description), packing


def pack(model, root, on_read=lambda _: None, record="tile", thread_safe=True, memory_bytes=None):
    description, weights, packing = opened(model, record=record)
    watched = Watched(weights, on_read, thread_safe)
    return ensure_store(root, description, watched, packing, Reporter(True), memory_bytes)


def contents(store):
    return {name: (store.folder / name).read_bytes() for name in FILES}


def interrupt(model, root, at_read, **options):
    def stop(number):
        if number == at_read:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pack(model, root, stop, **options)
    (folder,) = root.iterdir()
    return folder


@pytest.fixture
def whole(model, tmp_path_factory):
    """A store's files from one thread and no interruption, and the reads that they took."""
    reads = []
    store = pack(model, tmp_path_factory.mktemp("whole"), reads.append, thread_safe=False)
    return contents(store), len(reads)


@pytest.mark.parametrize("record", ["tile", "neuron"])
def test_threads_give_the_bytes_that_a_repair_makes(model, tmp_path, record):
    together = threading.Barrier(4, timeout=60)  # it breaks unless four jobs run at once
    store = pack(model, tmp_path, lambda number: number < 4 and together.wait(), record)

    _, weights, packing = opened(model, record=record)
    packer = Packer(packing, weights)
    experts = [
        (layer, e) for layer, ffn in enumerate(packing.model.ffns) for e in range(ffn.experts)
    ]
    records = b"".join(in_whole_pages(slab for one in experts for slab in packer.expert(*one)))
    tensors = [b"".join(in_whole_pages(packer.tensor(*one))) for one in packing.tensors.items()]
    assert contents(store)["records.bin"] == records
    assert contents(store)["tensors.bin"] == b"".join(tensors)
    assert store.manifest.conversion == packer.conversion()


@pytest.mark.parametrize("limit", [{"thread_safe": False}, {"memory_bytes": 10 * MIB}])
def test_unsafe_weights_and_a_tight_budget_get_only_the_callers_thread(model, tmp_path, limit):
    seen = set()
    pack(model, tmp_path, lambda _: seen.add(threading.current_thread()), **limit)
    assert seen == {threading.current_thread()}


def test_kept_blocks_are_not_decoded_but_a_bad_scale_is_still_refused(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    path = convert(make_checkpoint(tmp_path / "model", **sizes), lambda name: Type.Q4_0)
    description, weights, packing = opened(path, "own")
    names, read = [], weights.read
    weights.read = lambda name, *window: names.append(name) or read(name, *window)
    ensure_store(tmp_path / "good", description, weights, packing, Reporter())
    assert "1.0.down" in names  # for its norms
    assert not {"1.0.gate", "1.0.up", "1.query", "head"} & set(names)

    content = path.read_bytes()
    at = content.index(weights.blocks("2.0.up", range(1), range(64), "q4_0").tobytes())
    for scale in (np.nan, -60000):
        path.write_bytes(content[:at] + np.float16(scale).tobytes() + content[at + 2 :])
        with pytest.raises(InputError, match=r"2\.0\.up hold NaN, or values too large"):
            ensure_store(tmp_path / "bad", *opened(path, "own"), Reporter())
        assert list((tmp_path / "bad").iterdir()) == []


@pytest.mark.parametrize("quant", WEIGHT_TYPES)
def test_blocks_that_pass_by_their_scales_are_in_range_when_decoded(quant):
    kind, rng = WEIGHT_TYPES[quant], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (3000, 1, kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        in_range = np.abs(dequantise(blocks, quant)).max(axis=1) <= 65504
    assert not any(_surely_in_range(block[None], quant) for block in blocks[~in_range])


@pytest.mark.parametrize("share", [0.2, 0.45, 0.7, 0.99])
def test_packing_resumes_and_ends_with_the_same_files(model, tmp_path, whole, share, capsys):
    expected, reads = whole
    folder = interrupt(model, tmp_path, int(share * reads), thread_safe=False)
    for path in folder.rglob("*.bin"):  # as after a kill, or a power cut
        path.write_bytes(path.read_bytes() + b"never saved" * 1000)
    again = []
    store = pack(model, tmp_path, again.append)
    assert contents(store) == expected
    assert len(again) <= reads - int(share * reads) + 2  # a slab is up to three reads
    assert "Resuming packing at" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [store.folder]


def test_packing_gets_there_through_many_interruptions(model, tmp_path, whole):
    for _ in range(3):
        interrupt(model, tmp_path, whole[1] // 4)
    assert contents(pack(model, tmp_path)) == whole[0]


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: os.truncate(path, 8)])
@pytest.mark.parametrize("name", [*FILES[:3], "norms.bin", "journal.json"])
def test_nothing_damaged_is_kept(model, tmp_path, whole, name, harm):
    (path,) = interrupt(model, tmp_path, whole[1] - 10).rglob(name)
    harm(path)
    assert contents(pack(model, tmp_path)) == whole[0]


def test_what_was_packed_as_another_architecture_is_not_kept(model, tmp_path):
    interrupt(model, tmp_path / "resumed", 100)
    description, weights, packing = opened(model)
    packing = replace(packing, model=packing.model.with_transformer(tied_head=True))
    stores = [
        ensure_store(tmp_path / root, description, weights, packing, Reporter())
        for root in ("resumed", "fresh")
    ]
    assert contents(stores[0]) == contents(stores[1])


def test_weights_that_change_meanwhile_are_never_mixed_in(model, tmp_path):
    own, root = shutil.copytree(model, tmp_path / "model"), tmp_path / "stores"
    expected = contents(pack(own, tmp_path / "fresh"))
    interrupt(own, root, 50)

    def change(number):
        if number == 20:
            make_checkpoint(own, "qwen2_moe", seed=1)

    with pytest.raises(InputError, match=r"model\.safetensors was (changed|replaced) while in use"):
        pack(own, root, change, thread_safe=False)
    assert not catalog.entries(root)
    assert contents(pack(make_checkpoint(own, "qwen2_moe"), root)) == expected


def test_a_full_disk_keeps_what_was_written_and_only_the_rest_needs_room(
    model, tmp_path, whole, monkeypatch
):
    size, write = sum(len(whole[0][name]) for name in FILES[:3]), os.write
    room = [size * 3 // 4]

    def write_while_there_is_room(descriptor, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room[0] -= (written := write(descriptor, data[: room[0]]))
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_while_there_is_room)
        with pytest.raises(InputError, match="No space left on device; make room and run this"):
            pack(model, tmp_path)

    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size // 8))
    with pytest.raises(InputError, match=r"the store needs \S+ KiB more"):
        pack(model, tmp_path)
    with pytest.raises(InputError, match=r"lists \S+ KiB of unfinished stores"):
        pack(model, tmp_path, record="neuron")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size // 2))
    assert contents(pack(model, tmp_path)) == whole[0]


def test_commands_show_count_and_delete_an_unfinished_store(model, tmp_path):
    folder, command = interrupt(model, tmp_path, 100), ("cache", "--store-dir", tmp_path)
    listed = cli_json(*command)
    (entry,) = listed["unfinished"]
    assert (listed["stores"], entry["model"]) == ([], str(model))
    assert entry["size_bytes"] == sum(p.stat().st_size for p in folder.rglob("*") if p.is_file())
    assert f"{entry['name']} is {entry['share_done']:.0%} packed" in cli(*command).stdout
    plan = ("run", model, "--dry-run", "--quant", "q4_0", "--store-dir", tmp_path)
    planned = cli_json(*plan)
    assert planned["disk_needed_bytes"] <= 1.01 * planned["store_bytes"] - entry["size_bytes"]
    with catalog.locked(folder):
        assert "is being packed" in refusal(*command, "--delete", model)
    assert cli_json(*command, "--delete", entry["name"])["deleted"] == [entry["name"]]
    assert list(tmp_path.iterdir()) == []
