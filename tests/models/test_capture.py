"""A replay must compute what the captured model's own FFN layers did."""

import json

import numpy as np
import pytest
import torch
import transformers
from support import all_outputs, cli_json, engine_for, pack, relative_error

import pinfer_tune
from pinfer_tune.deploy.texts import builtin_texts

LLAMA = {"hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 4}
NO_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "gpt2": ({"n_embd": 64, "n_head": 4}, "mlp"),  # GELU, biases, and transposed weights
    "gemma": (LLAMA | {"num_key_value_heads": 2, "head_dim": 16}, "mlp"),  # a gated GELU
    "phi3": (LLAMA, "mlp"),  # gate and up in one matrix
    "opt": ({"hidden_size": 64, "ffn_dim": 100, "num_attention_heads": 4}, "fc2"),
}
BATCHES = [{"input_ids": ids} for ids in torch.arange(120).reshape(3, 1, 40)]


def random_model(kind):
    torch.manual_seed(0)
    sizes = MODELS[kind][0] | NO_SPECIAL_TOKENS | {"num_hidden_layers": 2, "vocab_size": 200}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model.eval()


@pytest.mark.parametrize("kind", MODELS)
def test_a_replay_gives_the_models_own_ffn_outputs(tmp_path, kind):
    model, seen = random_model(kind), []
    pinfer_tune.capture(model, BATCHES, tmp_path / "replay")
    for name, module in model.named_modules():
        if name.endswith(f".{MODELS[kind][1]}"):
            module.register_forward_hook(
                lambda _, __, out: seen.append(out.detach().reshape(40, -1))
            )
    model(**BATCHES[1])
    engine = engine_for(pack(tmp_path / "replay", tmp_path, "f16", "neuron"))
    assert relative_error(all_outputs(engine, range(40, 80)), np.stack(seen, axis=1)) < 3e-3


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_padding_is_not_recorded(tmp_path, kind):
    mask = (torch.arange(100) < 30).long().repeat(4, 1)
    pinfer_tune.capture(random_model(kind), [{"input_ids": mask, "attention_mask": mask}], tmp_path)
    assert json.loads((tmp_path / "replay.json").read_text())["tokens"] == 120


def test_capture_refuses_what_it_cannot_record_and_leaves_nothing(tmp_path):
    model = random_model("opt")
    with pytest.raises(pinfer_tune.InputError, match="96 tokens or more, and this has 40"):
        pinfer_tune.capture(model, BATCHES[:1], tmp_path / "replay")
    with pytest.raises(pinfer_tune.InputError, match="found no FFN"):
        pinfer_tune.capture(
            torch.nn.Sequential(torch.nn.Linear(4, 4)),
            [{"input": torch.ones(4)}],
            tmp_path / "replay",
        )
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "photo").touch()
    with pytest.raises(pinfer_tune.InputError, match="already exists"):
        pinfer_tune.capture(model, BATCHES, tmp_path)


def test_a_predictor_finds_t5_smalls_neurons_in_a_part_of_its_bytes(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModel.from_pretrained("google-t5/t5-small")
    paragraphs = "\n\n".join(vars(builtin_texts()).values()).split("\n\n")
    pinfer_tune.capture(model, [tokenizer(paragraphs, padding=True, return_tensors="pt")], tmp_path)
    bench = cli_json("bench", tmp_path, "--quant", "f16", "--set", "selector=low_bit")
    assert (bench["label"], len(bench["selector_layers"])) == ("FFN-only", 6)
    assert 0 < bench["error"] <= 0.05
    assert min(layer["recall"] for layer in bench["selector_layers"]) >= 0.95
    assert np.mean([layer["touched"] for layer in bench["selector_layers"]]) <= 0.4
