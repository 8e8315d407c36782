"""A GGUF that is read where it lies, against the packed store of the same file."""

import os
import shutil
from dataclasses import replace
from itertools import cycle, islice

import gguf
import numpy as np
import pytest
from converted_models import CONTEXT, NAMES, gguf_of
from gguf import GGMLQuantizationType as Type
from gguf_files import convert, fuse
from support import all_outputs, engine_for, in_place, make_checkpoint, pack

from pinfer_tune import Setup
from pinfer_tune.deploy.load import deployment
from pinfer_tune.model.weight_types import WEIGHT_TYPES
from pinfer_tune.system.errors import ModelFileError
from pinfer_tune.system.progress import Reporter

TOKENS = list(range(40, 60))
STREAMED = {"hot_neuron_threshold": 0, "prefetch_depth": 1, "cache_size": 400_000}
BLOCKY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
BLOCKY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 3}


def logits(store, **knobs):
    return all_outputs(engine_for(store, **{"cluster_size": 1 << 20} | knobs), TOKENS, step=7)


def assert_same_as_packed(file, root):
    store, packed = in_place(file, root), pack(file, root, "own")
    expected, tile = logits(packed), store.layout.record_neurons
    np.testing.assert_array_equal(logits(store), expected)
    np.testing.assert_array_equal(logits(store, **STREAMED), expected)
    partly_pinned = STREAMED | {"hot_neuron_threshold": 0.6, "cluster_size": tile, "io_depth": 2}
    np.testing.assert_array_equal(logits(store, **partly_pinned), expected)
    assert not (store.folder / "records.bin").exists()
    return store


@pytest.mark.parametrize("parts", [0, 4])
@pytest.mark.parametrize(
    ("kind", "config"),
    [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("mixtral", {})],
)
def test_rows_and_columns_that_fill_no_block_are_padded_alike(tmp_path, kind, config, parts):
    model = make_checkpoint(tmp_path / "model", kind, **config)
    assert_same_as_packed(convert(model, split_max_tensors=parts), tmp_path)


def mixed(name):
    kinds = {"gate": Type.Q5_K, "up": Type.Q4_0, "0.ffn_down": Type.Q8_0, "down": Type.Q6_K}
    return next((kind for part, kind in kinds.items() if part in name), Type.Q4_K)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "MXFP4", "Q4_K", "Q6_K", "mixed", "fused"])
def test_quantised_blocks_give_the_same_bits(tmp_path, kind):
    model = make_checkpoint(tmp_path / "model", "mixtral", **BLOCKY)
    kind_of = mixed if kind == "mixed" else lambda _: Type.__members__.get(kind, Type.Q4_0)
    file = convert(model, kind_of, edit=fuse if kind == "fused" else None)
    store = assert_same_as_packed(file, tmp_path)
    assert sum(path.stat().st_size for path in store.folder.iterdir()) < file.stat().st_size / 10


@pytest.mark.parametrize("first", [0, 12])
def test_a_file_with_another_type_in_each_tensor_gives_the_same_bits(tmp_path, first):
    kinds = [Type[quant.upper()] for quant in WEIGHT_TYPES if quant != "q2"]
    remaining = islice(cycle(kinds), first, None)
    model = make_checkpoint(tmp_path / "model", "mixtral", **BLOCKY)
    assert_same_as_packed(convert(model, lambda _: next(remaining)), tmp_path)


def test_a_matrix_too_large_for_one_read_comes_in_pieces(tmp_path):
    sizes = {"hidden_size": 516, "intermediate_size": 2250, "num_hidden_layers": 1}
    file = convert(make_checkpoint(tmp_path / "model", **sizes))
    engine = engine_for(assert_same_as_packed(file, tmp_path), cluster_size=4096, **STREAMED)
    engine.decode(1)
    assert engine.counters().reads == 9
    assert 1 <= engine.counters().read_bytes / (3 * 516 * 2250 * 2) < 1.01


def with_f16_matrices(source, path):
    """The converter's small files are all F32, which needs converting."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        is_matrix = tensor.data.ndim > 1 and tensor.data.dtype == np.float32
        values = tensor.data.astype(np.float16) if is_matrix else tensor.data
        writer.add_tensor(tensor.name, values, raw_dtype=None if is_matrix else tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", NAMES)
def test_every_family_gives_the_same_bits(tmp_path, name):
    file = with_f16_matrices(gguf_of(name), tmp_path / "model.gguf")
    store, packed = in_place(file, tmp_path), pack(file, tmp_path, "own")
    np.testing.assert_array_equal(
        logits(store, context=CONTEXT, **STREAMED), logits(packed, context=CONTEXT)
    )


@pytest.fixture
def file(tmp_path):
    model = make_checkpoint(tmp_path / "model", "mixtral", **BLOCKY)
    return convert(model, lambda _: Type.Q4_0, split_max_tensors=12)


def overwrite(file):
    """The hardest change to see: the same size and time, behind a new mode."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(before.st_size - 50_000)
        opened.write(bytes(20_000))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    file.chmod(0o640)


def replace_with_a_copy(file):
    shutil.copy2(file, file.with_name("copy"))
    file.with_name("copy").replace(file)


@pytest.mark.parametrize("knobs", [STREAMED | {"cache_size": 0}, {}], ids=["streamed", "pinned"])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda file: os.truncate(file, 9000), "was cut short"),
        (overwrite, "was changed"),
        (replace_with_a_copy, "was replaced"),
        (lambda file: file.unlink(), "was removed"),
    ],
)
def test_a_change_to_any_part_stops_the_very_next_token(tmp_path, file, knobs, change, said):
    store = in_place(file, tmp_path)
    engine = engine_for(store, cluster_size=512, **knobs)
    engine.prefill(TOKENS)
    change(file)
    for attempt in (lambda: engine.decode(1), lambda: engine.decode(1), lambda: logits(store)):
        with pytest.raises(ModelFileError, match=f"{file.name} {said} while in use"):
            attempt()


def test_a_changed_file_is_read_anew_and_never_written_to(tmp_path, file):
    parts = sorted(file.parent.glob("*.gguf"))
    before = [(part.read_bytes(), part.stat().st_ctime_ns) for part in parts]
    old = logits(in_place(file, tmp_path), **STREAMED)
    assert [(part.read_bytes(), part.stat().st_ctime_ns) for part in parts] == before
    overwrite(file)
    new = logits(in_place(file, tmp_path), **STREAMED)
    np.testing.assert_array_equal(new, logits(pack(file, tmp_path, "own")))
    assert not np.array_equal(new, old)


def test_the_first_token_needs_no_pass_over_the_file_and_no_profile(tmp_path, monkeypatch):
    sizes = BLOCKY | {"num_local_experts": 64}
    file = convert(make_checkpoint(tmp_path / "model", "mixtral", **sizes))
    setup = Setup(context=64, store_dir=tmp_path / "stores", backend="native")
    whole = deployment(str(file), setup, Reporter())
    budget = whole.prepared.fitter().plan(whole.spec.params).total_bytes - file.stat().st_size // 2
    shutil.copy(file, other := tmp_path / "other.gguf")
    monkeypatch.setattr("pinfer_tune.system.worker.call", lambda job: job())
    monkeypatch.delattr("pinfer_tune.plugins.gguf.weights.file_digest")
    spec = deployment(str(other), replace(setup, memory_bytes=budget), Reporter()).spec
    assert (spec.profile, spec.params.hot_neuron_threshold) == (None, 0)
    assert sum(path.stat().st_size for path in spec.store.iterdir()) < file.stat().st_size / 100


@pytest.mark.parametrize("knobs", [STREAMED, {}], ids=["streamed", "pinned"])
@pytest.mark.parametrize("name", ["0.ffn_down_exps", "1.attn_k", "token_embd"])
@pytest.mark.parametrize("at", [20, 22], ids=["scale", "minimum"])
def test_a_scale_that_is_not_finite_is_refused(tmp_path, name, knobs, at):
    model = make_checkpoint(tmp_path / "model", "mixtral", **BLOCKY)
    file = convert(model, lambda _: Type.Q4_1)
    tensor = next(one for one in gguf.GGUFReader(file, "r+").tensors if name in one.name)
    tensor.data[..., at : at + 2] = np.float16([np.nan]).view(np.uint8)
    tensor.data.flush()
    with pytest.raises(ModelFileError, match="holds weights that are NaN or infinite"):
        logits(in_place(file, tmp_path), **knobs)


@pytest.mark.parametrize("damaged", ["tensors.bin", "checksums.bin", "tokenizer.json"])
def test_its_own_small_files_are_written_again_after_damage(tmp_path, file, in_process, damaged):
    store = in_place(file, tmp_path)
    expected, path = logits(store), store.folder / damaged
    (store.folder / "profile-kept.npz").touch()
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(logits(store), expected)
    assert (store.folder / "profile-kept.npz").exists()
