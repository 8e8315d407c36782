"""GGUF files from the format's own writer, against the checkpoints that they were made from."""

import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from in_this_process import refused  # noqa: F401 (a fixture)
from support import all_outputs, cli_json, engine_for, make_checkpoint, pack, relative_error

from pinfer_tune import InputError, Setup
from pinfer_tune.deploy.store_choice import choose_packing
from pinfer_tune.engine.support import lacking
from pinfer_tune.hooks import registry
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.store.store import RECORDS
from pinfer_tune.system.progress import Reporter

TOKENS = list(range(40, 60))
BLOCKY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
BLOCKY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def logits(store, backend="native", **knobs):
    return all_outputs(engine_for(store, backend, cluster_size=256, **knobs), TOKENS, step=7)


@pytest.mark.parametrize("parts", [0, 9])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_at_f16_a_file_gives_the_logits_of_its_source_whole_or_split(tmp_path, kind, parts):
    model = make_checkpoint(tmp_path / "model", kind)
    file = convert(model, split_max_tensors=parts)
    assert (len(list(model.glob("*.gguf"))) > 1) == bool(parts)
    np.testing.assert_array_equal(
        logits(pack(file, tmp_path, "own")), logits(pack(model, tmp_path))
    )


def test_a_file_brings_its_tokenizer_and_chat_template_under_any_name(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    blob = convert(model).rename(tmp_path / "sha256-0123")
    args = ("Grüße, 世界", "--chat", "--max-tokens", 9)
    found, expected = (
        cli_json("generate", blob, *args),
        cli_json("generate", model, *args, "--quant", "f16"),
    )
    assert (found["tokens"], found["text"]) == (expected["tokens"], expected["text"])


def as_q4_k_m(name):
    return Type.Q6_K if name.startswith(("blk.1.ffn_down", "blk.1.attn_v", "output")) else Type.Q4_K


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "Q4_K_M", "MXFP4"])
def test_the_common_types_run_with_their_values_unchanged(tmp_path, isa, kind):
    model = make_checkpoint(tmp_path / "model", "mixtral", num_local_experts=2, **BLOCKY)
    file = convert(model, as_q4_k_m if kind == "Q4_K_M" else lambda name: Type[kind])
    store, expected = pack(file, tmp_path, "own"), logits(pack(model, tmp_path), "reference")
    assert not store.manifest.conversion.notable
    assert relative_error(logits(store, "reference"), expected) < 3e-3
    found = logits(store)
    assert relative_error(found, expected) < 0.05
    np.testing.assert_array_equal(logits(store, hot_neuron_threshold=0, cache_size=1 << 20), found)


MIXES = {  # the gate, up, down, the embedding, and the rest
    "k-quants": ("Q2_K", "Q3_K", "IQ4_XS", "Q2_K", "Q3_K"),
    "short blocks": ("Q4_1", "Q5_0", "IQ4_NL", "Q5_1", "BF16"),
    "codebooks": ("IQ2_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ1_M"),
    "floats": ("BF16", "F16", "BF16", "BF16", "NVFP4"),
}


def mixed(tmp_path, types):
    model = make_checkpoint(tmp_path / "model", "mixtral", num_local_experts=2, **BLOCKY)
    parts = ("ffn_gate", "ffn_up", "ffn_down", "token_embd", "")

    def kind_of(name):
        return next(Type[kind] for part, kind in zip(parts, types, strict=True) if part in name)

    return model, convert(model, kind_of)


@pytest.mark.parametrize("mix", MIXES)
def test_no_type_is_widened_whatever_the_mix(tmp_path, mix):
    model, file = mixed(tmp_path, MIXES[mix])
    store, expected = pack(file, tmp_path, "own"), logits(pack(model, tmp_path), "reference")
    experts = [one for one in gguf.GGUFReader(file).tensors if "_exps" in one.name]
    assert store.packing.record_bytes == sum(one.n_bytes for one in experts)
    assert not store.manifest.conversion.notable
    assert relative_error(logits(store, "reference"), expected) < 3e-3
    assert relative_error(logits(store), expected) < 0.05


def test_bf16_stays_itself_in_rows_that_fill_no_block_and_is_f16_in_neuron_records(tmp_path):
    model = make_checkpoint(tmp_path / "model", hidden_size=72, intermediate_size=100)
    file = convert(model, lambda name: Type.BF16)
    tiles, neurons = (pack(file, tmp_path, "own", record) for record in ("tile", "neuron"))
    assert (set(tiles.layout.quants), set(neurons.layout.quants)) == ({"bf16"}, {"f16"})
    for store in (tiles, neurons):
        assert relative_error(logits(store), logits(pack(model, tmp_path))) < 3e-3


@pytest.mark.parametrize(
    ("types", "backend", "quants"),
    [
        (MIXES["codebooks"], "opencl", ("q8_0",) * 3),
        (("Q4_0", "Q8_0", "Q8_0", "F16", "F16"), "opencl", ("q4_0", "q8_0", "q8_0")),
        (MIXES["floats"][:1] * 5, "opencl", ("f16",) * 3),
        (MIXES["codebooks"], "onnx", ("iq2_xs", "iq3_s", "iq3_xxs")),
        (("Q3_K", "Q3_K", "Q4_K", "F16", "F16"), "opencl", ("q8_0", "q8_0", "q4_k")),
    ],
)
def test_types_are_widened_only_for_a_named_backend_that_then_runs(
    tmp_path, types, backend, quants
):
    file = str(mixed(tmp_path, types)[1])
    packing = choose_packing(registry.reader(file).describe(file), Setup(backend=backend))
    assert packing.layout.quants == quants
    assert packing.in_place == (quants == tuple(kind.lower() for kind in types[:3]))
    assert lacking(registry.installed(backend), packing) is None


def test_a_store_of_the_files_own_types_is_not_replaced_by_a_widened_one(tmp_path):
    file = convert(make_checkpoint(tmp_path / "model", **BLOCKY), lambda _: Type.Q4_1)
    own, reader = pack(file, tmp_path, "own").packing, registry.reader(str(file))
    described = reader.describe(str(file))
    with pytest.raises(InputError, match="a store of its own, with --store-dir"):
        ensure_store(tmp_path, described, reader.weights(described), own.widened, Reporter())
    assert pack(file, tmp_path, "own").packing == own


def test_a_store_with_widened_types_is_kept_and_repaired_as_it_is(tmp_path):
    _, file = mixed(tmp_path, MIXES["k-quants"])
    reader = registry.reader(str(file))
    described = reader.describe(str(file))
    own = Packing(described.architecture, "own", "tile", own_quants=described.own_quants)
    old = ensure_store(tmp_path, described, reader.weights(described), own.widened, Reporter())
    assert set(old.layout.quants) == {"q8_0"}
    assert 1e-3 < old.manifest.conversion.error < 1e-2
    records = (old.folder / RECORDS).read_bytes()
    os.truncate(old.folder / RECORDS, 4096)
    assert pack(file, tmp_path, "own").packing == own.widened
    assert (old.folder / RECORDS).read_bytes() == records


def patched(marker, skip, data):
    """Overwrites bytes that lie a little after some others."""

    def damage(file):
        content = bytearray(file.read_bytes())
        at = content.index(marker) + len(marker) + skip
        content[at : at + len(data)] = data
        file.write_bytes(content)

    return damage


def nan_scale(file):
    tensor = next(t for t in gguf.GGUFReader(file, "r+").tensors if t.name == UP.decode())
    tensor.data[3, :2] = np.float16([np.nan]).view(np.uint8)


def lose_a_part(file):
    file.unlink()
    convert(file.parent, split_max_tensors=20).unlink()


UP, HUGE = b"blk.1.ffn_up.weight", struct.pack("<Q", 1 << 60)
DAMAGE = {
    "is truncated, or not a GGUF file": lambda file: os.truncate(file, 3),
    "is truncated: it ends inside its header": lambda file: os.truncate(file, 2000),
    "is truncated: it has 90000 of": lambda file: os.truncate(file, 90_000),
    "has GGUF version 1": patched(b"GGUF", 0, b"\1"),
    f"claims {1 << 60} tensors": patched(b"GGUF", 4, HUGE),
    f"claims a value of {1 << 60} bytes": patched(b"GGUF", 20, HUGE),
    f"claims {1 << 60} items in a list": patched(b"tokenizer.ggml.tokens", 8, HUGE),
    f"claims the shape [{1 << 60}, 256]": patched(UP, 12, HUGE),
    "block_count: Input should be less": patched(b"block_count", 4, b"\xff" * 4),
    "has the type 99, which is not supported": patched(UP, 20, b"\x63"),
    "has the type I8, which is not supported": patched(UP, 20, bytes([Type.I8])),
    "the architecture 'mamba' is not supported": patched(b"general.architecture", 12, b"mamba"),
    "the pre-tokenizer 'other' is not supported": patched(b"ggml.pre", 12, b"other"),
    "00002-of-00002.gguf: No such file": lose_a_part,
    "is a LoRA adapter": lambda file: convert(file.parent, edit=lambda w: w.add_type("adapter")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_by_its_cause_and_leaves_no_store(tmp_path, refused, cause):  # noqa: F811
    model = make_checkpoint(tmp_path / "model", **BLOCKY)
    DAMAGE[cause](convert(model, lambda name: Type.Q8_0))
    assert cause in refused("run", *model.glob("*.gguf"), "--store-dir", "stores")
    assert list(tmp_path.glob("stores/*")) == []


def test_a_scale_that_is_not_a_number_is_refused_in_either_layout(tmp_path, refused):  # noqa: F811
    nan_scale(file := convert(make_checkpoint(tmp_path / "model", **BLOCKY), lambda _: Type.Q8_0))
    run = ("run", file, "--store-dir", "stores")
    assert "1.0.up hold NaN" in refused(*run, "--set", "layout=packed")
    assert list(tmp_path.glob("stores/*")) == []
    assert f"{file} holds weights that are NaN" in refused(*run)
