"""How names are spelled, which file a tag stands for, and other programs' folders."""

import json

import pytest
from pinfer_tune.plugins.gguf import ollama
from pinfer_tune.plugins.gguf.tags import choose, tags
from pinfer_tune.plugins.huggingface.names import HubName, parse_name

from pinfer_tune.hooks import registry
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

SITE = "https://huggingface.co/o/r"
SPELLINGS = {
    "o/r": (None, None),
    "o/r@main": (None, None),
    "o/r:q4_k_m": (None, "q4_k_m"),
    "o/r@v1.0": ("v1.0", None),
    "o/r@refs/pr/3:Q8_0": ("refs/pr/3", "Q8_0"),
    "o/r:Q8_0@dev": ("dev", "Q8_0"),
    "o/r@dev:sub/a@b.gguf": ("dev", "sub/a@b.gguf"),
    "hf.co/o/r:UD-Q4_K_XL": (None, "UD-Q4_K_XL"),
    "huggingface.co/o/r": (None, None),
    "hf://o/r/a.gguf": (None, "a.gguf"),
    f"{SITE}/": (None, None),
    f"{SITE}#usage": (None, None),
    f"{SITE}/tree/main/Q4_K_M": (None, "Q4_K_M"),
    f"{SITE}/tree/refs%2Fpr%2F3": ("refs/pr/3", None),
    f"{SITE}/blob/dev/config.json": ("dev", None),
    f"{SITE}/blob/refs/pr/3/a%20b.gguf": ("refs/pr/3", "a b.gguf"),
    f"{SITE}/resolve/main/sub/a.gguf?download=true": (None, "sub/a.gguf"),
    f"{SITE}?show_file_info=sub%2Fa.gguf": (None, "sub/a.gguf"),
    "https://me:hf_secret@huggingface.co/o/r": (None, None),
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_spelling(text):
    assert parse_name(text) == HubName("o/r", *SPELLINGS[text])


@pytest.mark.parametrize(
    "text",
    ["", "./o/r", "/o/r", "o/r/a.gguf", "o/r:", "o/r@", "o/r@../x", "https://example.invalid/o/r"],
)
def test_what_is_no_name_on_the_hub(text):
    assert parse_name(text) is None


SPLIT = "Q6_K/M-Q6_K-00001-of-00002.gguf"
FILES = [
    "README.md", "M-BF16.gguf", "M.f16.gguf", "M-Q2_K.gguf", "M-Q2_K_L.gguf", "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M-Q8_0.gguf", "m_iq4_xs.gguf", SPLIT,
    "Q6_K/M-Q6_K-00002-of-00002.gguf", "UD-IQ1_S/M.gguf", "A-mmproj-F16.gguf", "imatrix.gguf",
    "mtp-M-Q4_K_M.gguf", "MTP/M-Q8_0.gguf", "A-draft-Q4_K_M.gguf", "eagle3-M-Q5_0.gguf",
]  # fmt: skip
CHOICES = {
    None: "M-Q4_K_M.gguf",
    "latest": "M-Q4_K_M.gguf",
    "q4_K_m": "M-Q4_K_M.gguf",
    "ud-q4_k_m": "M-UD-Q4_K_M.gguf",
    "Q4_K_XL": "M-UD-Q4_K_XL.gguf",
    "F16": "M.f16.gguf",
    "Q2_K": "M-Q2_K.gguf",
    "Q8_0": "M-Q8_0.gguf",
    "IQ4_XS": "m_iq4_xs.gguf",
    "q6_k": SPLIT,
    "m-q6_k-00002-of-00002.gguf": SPLIT,
    "UD-IQ1_S": "UD-IQ1_S/M.gguf",
    "m-bf16": "M-BF16.gguf",
    "M-Q8_0.gguf": "M-Q8_0.gguf",
    "MTP/M-Q8_0.gguf": "MTP/M-Q8_0.gguf",
    "Q4_K": None,
    "Q5_0": None,
    "imatrix": None,
}


@pytest.mark.parametrize("tag", CHOICES)
def test_a_tag(tag):
    assert choose("o/r", tag, FILES) == CHOICES[tag]


def test_without_a_tag_q8_0_comes_second_and_then_the_first_model():
    files = ["a-mmproj-Q4_K_M.gguf", "m-Q5_0.gguf", "m-F16.gguf"]
    assert choose("o/r", None, [*files, "m-Q8_0.gguf"]) == "m-Q8_0.gguf"
    assert choose("o/r", None, files) == "m-F16.gguf"


def test_a_model_with_mtp_in_its_own_name_is_no_draft():
    assert choose("o/r", "Q8_0", ["M-MTP-Q4_0.gguf", "M-MTP-Q8_0.gguf"]) == "M-MTP-Q8_0.gguf"


def test_a_model_that_was_quantised_with_an_imatrix_is_not_taken_for_one():
    matrices = [
        "imatrix-M-Q8_0.gguf",
        "M-Q8_0.imatrix.gguf",
        "M-imatrix.gguf",
        "M-BF16-imatrix.gguf",
    ]
    assert tags([*matrices, "M-imatrix-Q6_K.gguf", "M-IQ2_S-imatrix.gguf"]) == ["IQ2_S", "Q6_K"]


def test_each_listed_tag_chooses_a_model_of_its_own():
    files = [*FILES, "other-Q2_K.gguf", "plain.gguf"]
    assert len({choose("o/r", tag, files) for tag in tags(files)} - {None}) == 13
    with pytest.raises(InputError, match=r"any of 2 files.*: M-Q2_K.gguf, other-Q2_K.gguf$"):
        choose("o/r", "q2_k", files)


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Adds a model to one of Ollama's folders, and returns its blob."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "chosen"))
    monkeypatch.setattr(ollama, "SERVICE_FOLDER", tmp_path / "service")
    monkeypatch.chdir(tmp_path)

    def pull(path, digit, folder="chosen", kinds=("projector", "model", "template")):
        blob = tmp_path / folder / "blobs" / f"sha256-{digit * 64}"
        manifest = tmp_path / folder / "manifests" / "registry.ollama.ai" / path
        layers = [
            {
                "mediaType": f"application/vnd.ollama.image.{kind}",
                "digest": f"sha256:{(digit if kind == 'model' else 'f') * 64}",
            }
            for kind in kinds
        ]
        for file, text in ((blob, "GGUF"), (manifest, json.dumps({"layers": layers}))):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return blob

    return pull


def resolve(model):
    return registry.resolve(model, Reporter())


@pytest.mark.parametrize("folder", ["chosen", ".ollama/models", "service"])
def test_ollamas_names_in_each_of_its_folders(pull, folder):
    latest, large = (
        pull("library/qwen3/latest", "1", folder),
        pull("library/qwen3/30b", "2", folder),
    )
    assert resolve("qwen3") == resolve("https://ollama.com/library/qwen3") == str(latest)
    assert resolve("Qwen3:30B") == resolve("registry.ollama.ai/library/qwen3:30b") == str(large)


def test_a_path_and_a_built_in_name_win_over_ollama(pull, tmp_path):
    pull("library/qwen3/30b", "1")
    pull("library/builtin/latest", "2")
    (tmp_path / "qwen3:30b").write_text("GGUF")
    assert [resolve("qwen3:30b"), resolve("builtin")] == ["qwen3:30b", "builtin"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("qwen3", "no tag 'latest' of qwen3 here; it has 30b, 4b$"),
        ("qwen3:8b", "no tag '8b' of qwen3 here; it has 30b, 4b$"),
        ("gemma3:4b", "run `ollama pull gemma3:4b`"),
        ("qwen3:4b", "file of Ollama's qwen3:4b is missing"),
        ("tuned:1", "LoRA adapter"),
        ("cloud:1", "has no GGUF file"),
    ],
)
def test_what_ollama_cannot_supply(pull, name, cause):
    pull("library/qwen3/30b", "1")
    pull("library/qwen3/4b", "2").unlink()
    pull("library/tuned/1", "3", kinds=("model", "adapter"))
    pull("library/cloud/1", "4", kinds=())
    with pytest.raises(InputError, match=cause):
        resolve(name)
