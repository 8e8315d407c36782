"""Puts a small random model of each family through llama.cpp's own converter, and compares logits.

    python reports/converter.py --source LLAMA_CPP_TREE --peer PYTHON_WITH_LLAMA_CPP [--keep]

It needs the `test` and `transformers` dependency groups. With --keep, the files and llama.cpp's
logits replace those in tests/converted, which the unit tests read.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from tokenizers import Tokenizer

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from converted_models import CONTEXT, CONVERTED, TOKENS  # noqa: E402
from random_models import FAMILIES, save_random, their_logits  # noqa: E402
from support import all_outputs, edit_config, engine_for, pack, relative_error  # noqa: E402

# The converter knows tokenizers by a digest, and so would refuse the tests' one of single bytes.
CONVERT = """
import runpy, sys
source = sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
import conversion.base as base

def set_vocab(self):
    import json
    tokens = list(json.loads((self.dir_model / "tokenizer.json").read_text())["model"]["vocab"])
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("gpt-2")
    self.gguf_writer.add_token_list([*tokens, "<end>", "ab", "[PAD258]"])
    self.gguf_writer.add_token_types([1] * 256 + [3, 1, 5])
    self.gguf_writer.add_token_merges(["a b"])
    self.gguf_writer.add_eos_token_id(256)
    settings = json.loads((self.dir_model / "tokenizer_config.json").read_text())
    self.gguf_writer.add_chat_template(settings["chat_template"])

def prepare_metadata(self, vocab_only, prepare=base.TextModel.prepare_metadata):
    type(self).set_vocab = set_vocab
    prepare(self, vocab_only=vocab_only)

# It finds Qwen3.8's indexers by the name that the real config has, which transformers now replaces.
def load_hparams(*args, load=base.ModelBase.load_hparams, **options):
    config = load(*args, **options)
    if "indexed_attention" in (config.get("layer_types") or ()):
        types = config["layer_types"]
        config["layer_types"] = [one.replace("indexed_", "full_") for one in types]
    return config

base.ModelBase.load_hparams = staticmethod(load_hparams)
base.TextModel.prepare_metadata = prepare_metadata
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""
LOGITS = """
import json, sys
import llama_cpp, numpy
path, out, context, tokens = json.load(sys.stdin)
model = llama_cpp.Llama(path, n_ctx=context, logits_all=True, n_threads=1, n_threads_batch=1)
model.eval(tokens)
numpy.save(out, model.scores[: len(tokens)].astype(numpy.float16))
print(llama_cpp.__version__)
"""


def run(*command: object, stdin: str = "") -> str:
    done = subprocess.run([*map(str, command)], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout.strip()


def save_checkpoint(folder: Path, kind: str, changes: dict[str, Any]) -> Any:
    """With the real models' values, where llama.cpp would depart from transformers on others."""
    changes = changes | {"rms_norm_eps": 1e-6}  # it gives this to DeltaNet's and the latent norms
    if kind == "ministral":  # which is converted as a Mistral, without a window
        changes |= {"sliding_window": CONTEXT}
    model = save_random(folder, kind, changes)
    if kind == "ministral":
        edit_config(folder, architectures=["MistralForCausalLM"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["ab", "[PAD258]"])  # Gemma's embedding is cut to the tokenizer's size
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def compare(name: str, folder: Path, options: argparse.Namespace) -> tuple[list[float], str]:
    """The errors of ours from llama.cpp and from transformers, and of llama.cpp from that."""
    checkpoint, file, saved = folder / name, folder / f"{name}.gguf", folder / f"{name}.npy"
    expected = their_logits(save_checkpoint(checkpoint, *FAMILIES[name]), TOKENS)
    settings = ["--outtype", "f16", "--outfile", file, "--model-name", "random"]
    run(sys.executable, "-c", CONVERT, options.source, checkpoint, *settings)
    job = json.dumps([str(file), str(saved), CONTEXT, TOKENS])
    version = run(options.peer, "-c", LOGITS, stdin=job)
    peer = np.load(saved).astype(np.float32)
    ours = all_outputs(engine_for(pack(file, folder, "own"), context=CONTEXT), TOKENS, 16)
    if options.keep:
        for path in (file, saved):
            shutil.copy(path, CONVERTED)
        shutil.copy(checkpoint / "config.json", CONVERTED / f"{name}.json")
    pairs = (ours, peer), (ours, expected), (peer, expected)
    return [relative_error(*pair) for pair in pairs], version


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--source", type=Path, required=True, help="llama.cpp's source tree")
    parser.add_argument("--peer", type=Path, required=True, help="a Python with llama-cpp-python")
    parser.add_argument("--keep", action="store_true")
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    options, rows, version = parser.parse_args(), [], ""
    for name in options.families:
        with tempfile.TemporaryDirectory() as folder:
            errors, version = compare(name, Path(folder), options)
        rows.append([name, *errors])
        print(*rows[-1], file=sys.stderr)
    headers = [
        "Family",
        "Ours from llama.cpp",
        "Ours from transformers",
        "llama.cpp from transformers",
    ]
    text = (
        "# Logits of converted models\n\n"
        f"Written by `reports/converter.py`, with llama-cpp-python {version} and its converter. "
        f"Each model is small, with random weights at f16. A figure is the relative error of the "
        f"logits of {len(TOKENS)} tokens. llama.cpp's are kept as f16, which alone gives 2e-4.\n\n"
        f"{tabulate(rows, headers, 'github', floatfmt='.1e')}\n"
    )
    print(text)
    if options.families == list(FAMILIES):
        Path(__file__).with_suffix(".md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
