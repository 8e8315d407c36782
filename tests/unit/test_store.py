import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import make_checkpoint, pack

from pinfer_tune import InputError
from pinfer_tune.model import blocks
from pinfer_tune.model.weight_types import quantise
from pinfer_tune.store.store import Store
from pinfer_tune.system.memo import digest


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_both_layouts_hold_exactly_ggufs_values(quant):
    values = np.random.default_rng(0).standard_normal((13, 288), np.float32)
    kind = gguf.GGMLQuantizationType[quant.upper()]
    expected = gguf.dequantize(gguf.quantize(values, kind), kind)
    panels = blocks.unpack_panels(blocks.pack_panels(values, quant), quant, 288)
    np.testing.assert_array_equal(panels[:13], expected)
    np.testing.assert_array_equal(
        blocks.unpack_rows(blocks.to_rows(quantise(values, quant), quant), quant, 288), expected
    )


@pytest.mark.parametrize("record", ["tile", "neuron"])
def test_records_hold_each_neurons_weights(tmp_path, monkeypatch, record):
    monkeypatch.setattr(
        "pinfer_tune.store.conversion._SLAB_VALUES", 64 * 76
    )  # several slabs an expert
    model = make_checkpoint(tmp_path / "model", "granitemoe")
    store, tensors = pack(model, tmp_path, "f16", record), load_file(model / "model.safetensors")
    layout, layer, expert = store.layout, 2, 3
    size = layout.bytes_of(layout.expert_neurons)
    offset = layer * layout.layer_bytes + expert * size
    found = layout.unpack(np.fromfile(store.folder / "records.bin", np.uint8, size, offset=offset))

    inward, down = (
        tensors[f"model.layers.{layer}.block_sparse_moe.{name}_linear.weight"][expert]
        for name in ("input", "output")
    )
    for part, expected in (
        (found.gate, inward[:150]),
        (found.up, inward[150:]),
        (found.down, down.T),
    ):
        np.testing.assert_array_equal(part[:150], expected)
        assert not part[150:].any()


def test_sharding_changes_nothing_in_the_store(tmp_path):
    stores = [
        pack(make_checkpoint(tmp_path / str(n), "mixtral", shards=n), tmp_path, "q4_0")
        for n in (1, 3)
    ]
    for name in ("records.bin", "tensors.bin"):
        assert (stores[0].folder / name).read_bytes() == (stores[1].folder / name).read_bytes()


def test_a_store_follows_the_weights_and_not_their_path(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    first = pack(model, tmp_path).folder
    assert pack(shutil.copytree(model, tmp_path / "copy"), tmp_path).folder == first
    assert pack(make_checkpoint(model, seed=1), tmp_path).folder != first
    assert pack(make_checkpoint(model, rope_theta=5e5), tmp_path).folder != first


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m["architecture"].update(hidden=999), "do not fit its architecture"),
        (lambda m: m["architecture"]["layers"][1]["mixer"].update(frequencies=[1.0] * 7), "rotary"),
        (lambda m: m["architecture"]["layers"][2]["ffn"].update(top_k=9), "experts"),
        (lambda m: m["architecture"]["layers"][0]["mixer"].update(window=-1), "window"),
        (lambda m: m["architecture"]["layers"][0].update(mixer=None), "mixer"),
        (lambda m: m.update(schema_version=99), "upgrade pinfer-tune"),
    ],
)
def test_a_manifest_that_would_mislead_the_kernels_is_refused(tmp_path, llama, edit, cause):
    path = pack(llama, tmp_path).folder / "store.json"
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    edit(manifest)
    path.write_text(json.dumps(manifest | {"checksum": digest(manifest)}))
    with pytest.raises(InputError, match=cause):
        Store.open(path.parent)


def test_a_disk_without_room_is_refused_before_packing(tmp_path, llama, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"the store needs .*, and 1 KiB is free"):
        pack(llama, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_packer_left_is_cleared(tmp_path, llama):
    (tmp_path / ".pinfer-tune-partial").mkdir()
    (tmp_path / ".pinfer-tune-partial" / "records.bin").write_text("half")
    store = pack(llama, tmp_path)
    assert list(tmp_path.iterdir()) == [store.folder]
