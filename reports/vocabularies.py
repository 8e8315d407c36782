"""Checks tokenizers, stop tokens and chat templates against llama.cpp's files and transformers.

    python reports/vocabularies.py LLAMA_CPP_SOURCE [--peer PYTHON] > reports/vocabularies.md

PYTHON has llama-cpp-python. With it, llama.cpp itself is asked too, which covers the rules of
splitting for which its source has no test vectors. The status is 1 if anything differs.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import tokenizers
from pinfer_tune.plugins.gguf.header import read_parts
from pinfer_tune.plugins.gguf.text import read_text_parts
from tabulate import tabulate
from transformers import PreTrainedTokenizerFast

from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.model.chat.encoding import Message
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.model.vocabulary import Kind
from pinfer_tune.serve.limits import Limits
from pinfer_tune.system.errors import InputError

VOCABULARIES = ("qwen35", "gemma-4", "qwen2", "phi-3", "llama-bpe")
VECTOR_END = "\n__ggml_vocab_test__\n"
CONTEXT = 8192
PROSE = builtin_texts().calibration.splitlines()
# llama.cpp only approximates the rules that cut a word where its case changes.
CASED = ("gpt-4o", "minimax-m2", "kimi-k2", "tekken")
CHANGE_OF_CASE = re.compile(r"[^\W\d_A-Z][A-Z]")
FRAGMENTS = (
    "the", " The", " cat", "NASA", "'s", "'LL", "n't", "1", "2345", "3.14", " ", "  ", "\t", "\n",
    "\n\n", "\r\n", ".", ",", "/", "//", "(", "_", "-", "$", "#", "\u00e9t\u00e9", " \u4e16\u754c",
    "\u3002", "\u304b\u306a", " \ud55c\uae00", " \u043c\u0438\u0440", "\U0001f999", "\u00a0",
)  # fmt: skip


@dataclass(frozen=True)
class Family:
    """`vocabulary` names llama.cpp's. Without it, one is made up with `pre` and `markers`."""

    templates: tuple[str, ...]
    pre: str = ""
    markers: str = ""  # the first begins a document, and the second is the EOS token
    stops: str = ""
    vocabulary: str = ""
    thought: str = "<think>Hm.</think>"  # how an answer begins


BAR, GAP = "\uff5c", "\u2581"
DEEPSEEK_END = f"<{BAR}end{GAP}of{GAP}sentence{BAR}>"
THINK = " <think> </think>"
FAMILIES = {
    "Qwen3.5": Family(
        ("Qwen3.5-4B",),
        "qwen35",
        "<|endoftext|> <|im_end|> <|im_start|>" + THINK,
        "<|endoftext|> <|im_end|>",
        thought="Hm.\n</think>\n\n",
    ),
    "Qwen3": Family(
        ("Qwen-Qwen3-0.6B", "Qwen3-Coder"),
        "qwen2",
        "<|endoftext|> <|im_end|> <|im_start|>" + THINK,
        "<|endoftext|> <|im_end|>",
    ),
    "gpt-oss": Family(
        ("openai-gpt-oss-120b",),
        "gpt-4o",
        "<|startoftext|> <|return|> <|endoftext|> <|call|> <|end|> <|start|> <|channel|> "
        "<|message|> <|constrain|>",
        "<|return|> <|endoftext|> <|call|>",
        thought="",  # transformers refuses an answer that has its channels
    ),
    "Gemma 4": Family(
        ("google-gemma-4-31B-it",),
        stops="<eos> <turn|> <|tool_response>",
        vocabulary="gemma-4",
        thought="<|channel>thought\nHm.<channel|>",
    ),
    "GLM": Family(
        ("GLM-4.6", "GLM-4.7-Flash"),
        "glm4",
        "[gMASK] <|endoftext|> <sop> <|system|> <|user|> <|assistant|> <|observation|>" + THINK,
        "<|endoftext|> <|user|> <|observation|>",
    ),
    "MiniMax M2": Family(("MiniMax-M2",), "minimax-m2", "]~!b[ [e~[ ]~b]" + THINK, "[e~["),
    "DeepSeek V3": Family(
        ("deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-V3.2"),
        "deepseek-v3",
        f"<{BAR}begin{GAP}of{GAP}sentence{BAR}> {DEEPSEEK_END} <{BAR}User{BAR}> "
        f"<{BAR}Assistant{BAR}>{THINK}",
        DEEPSEEK_END,
    ),
    "Kimi K2": Family(
        ("moonshotai-Kimi-K2", "Kimi-K2-Instruct", "Kimi-K2-Thinking"),
        "kimi-k2",
        "[BOS] [EOS] [EOT] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>"
        + THINK,
        "[EOS] [EOT] <|im_end|>",
    ),
    "Phi-3": Family(
        ("microsoft-Phi-3.5-mini-instruct",),
        stops="</s> <|endoftext|> <|end|>",
        vocabulary="phi-3",
        thought="",
    ),
    "SmolLM3": Family(
        ("HuggingFaceTB-SmolLM3-3B",),
        "smaug-bpe",
        "<|begin_of_text|> <|im_end|> <|end_of_text|> <|im_start|>" + THINK,
        "<|im_end|> <|end_of_text|>",
    ),
    "Ministral": Family(
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistralai-Mistral-Nemo-Instruct-2407"),
        "tekken",
        "<s> </s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK]",
        "</s>",
        thought="[THINK]Hm.[/THINK]",
    ),
}


class Tally:
    """Counts the cases that match, and remembers whether any did not."""

    def __init__(self) -> None:
        self.all_match = True

    def __call__(self, ours: Sequence[object], theirs: Sequence[object]) -> str:
        matching = sum(a == b for a, b in zip(ours, theirs, strict=True))
        self.all_match &= matching == len(theirs)
        return f"{matching} of {len(theirs)}"


def load(header: dict[str, Any]) -> tuple[Tokenizer, Path]:
    size, path, text = read_text_parts(header)
    return Tokenizer(path, text, size), path


def vocabulary_file(models: Path, name: str) -> Path:
    return models / f"ggml-vocab-{name}.gguf"


def check_vectors(path: Path, tally: Tally) -> str:
    ours = load(read_parts(path).values)[0]
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(VECTOR_END).split(VECTOR_END)
    expected = [list(map(int, one.split())) for one in Path(f"{path}.out").read_text().splitlines()]
    return tally([ours.encode(text, special=False) for text in texts], expected)


def random_texts() -> list[str]:
    chooser = random.Random(0)
    return ["".join(chooser.choices(FRAGMENTS, k=12)) for _ in range(1000)]


def write_made_up(path: Path, family: Family) -> Path:
    """Its merges are learnt across the ends of words, so a wrong cut changes the ids."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator([*PROSE, *random_texts()], trainer)
    learnt, markers = json.loads(learner.to_str())["model"], family.markers.split()
    words = sorted(learnt["vocab"], key=learnt["vocab"].get)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(family.pre)
    writer.add_token_list([*words, *markers])
    writer.add_token_types([Kind.NORMAL] * len(words) + [Kind.CONTROL] * len(markers))
    writer.add_token_merges([" ".join(pair) for pair in learnt["merges"]])
    writer.add_bos_token_id(len(words))
    writer.add_eos_token_id(len(words) + 1)
    if family.pre == "glm4":  # as llama.cpp's converter does
        writer.add_eot_token_id(len(words) + markers.index("<|user|>"))
        writer.add_eom_token_id(len(words) + markers.index("<|observation|>"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def ask_peer(python: str, model: Path, texts: list[str]) -> Any:
    command = [python, str(Path(__file__).with_name("llama_cpp_tokens.py"))]
    job = json.dumps({"model": str(model), "texts": texts})
    done = subprocess.run(command, input=job, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def conversations(thought: str) -> Iterator[list[Message]]:
    def turns(*contents: str) -> list[Message]:
        roles = ("user", "assistant")
        return [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]

    code = "Is `a[i] < b[i]` right?\n\n```c\nif (a[i] < b[i]) { return <x>; }\n```\n"
    for opening in ([], [{"role": "system", "content": "Answer briefly."}]):
        yield opening + turns("What causes tides?")
        yield opening + turns(code, " Yes: [1] <b>.\n", "\u4e3a\u4ec0\u4e48? \U0001f999")
        yield opening + turns("Hi", f"{thought}Hello.", "And?", f"{thought}More.", "Thanks")
        yield opening + turns(*["Why?", "Because."] * 100, "Oh.")
        yield opening + turns(*["\n".join(PROSE)[:2000]] * 3)


def or_error(encode: Callable[..., list[int]], *arguments: Any) -> list[int] | str:
    try:
        return encode(*arguments)
    except InputError as error:
        print(error, file=sys.stderr)
        return str(error)


def check_chats(header: dict[str, Any], template: Path, thought: str, tally: Tally) -> str:
    """Within the limits of `serve`, which are the tightest."""
    source = template.read_text()
    ours, path = load(header | {"tokenizer.chat_template": source})
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(path), **ours.config.special_tokens)
    # Where documents begin with BOS, llama.cpp begins a chat with it, whatever the template does.
    first, expected, chats = ours.encode(""), [], list(conversations(thought))
    for chat in chats:
        ids = theirs.apply_chat_template(
            chat, chat_template=source, add_generation_prompt=True, return_dict=False
        )
        expected.append(ids if ids[: len(first)] == first else first + ids)
    limits = Limits(CONTEXT, queue=0).prompt
    return tally([or_error(ours.encode_chat, chat, limits) for chat in chats], expected)


def check_family(
    family: Family, models: Path, scratch: Path, peer: str | None, tally: Tally
) -> list[str]:
    if family.vocabulary:
        path = vocabulary_file(models, family.vocabulary)
    else:
        path = write_made_up(scratch / f"{family.pre}.gguf", family)
    header = read_parts(path).values
    ours, tokens = load(header)[0], header["tokenizer.ggml.tokens"]
    stops, ids = [sorted(map(tokens.index, family.stops.split()))], "not asked"
    if peer:
        texts = [*PROSE, *random_texts(), *("\n" * count + "a" for count in range(70))]
        if family.pre in CASED:
            texts = [text for text in texts if not CHANGE_OF_CASE.search(text)]
        theirs = ask_peer(peer, path, texts)
        ids = tally([ours.encode(text, special=False) for text in texts], theirs["ids"])
        stops.append(theirs["stops"])
    found = list(ours.config.stop_tokens)
    same = tally([[found] * len(stops)], [stops]) == "1 of 1"
    named = " ".join(f"`{tokens[index]}`".replace("|", r"\|") for index in found)
    chats = [
        f"{name}: {check_chats(header, models / f'templates/{name}.jinja', family.thought, tally)}"
        for name in family.templates
    ]
    kind = "Real" if family.vocabulary else f"Made up, `{family.pre}`"
    return [kind, ids, named if same else f"WRONG: {named}", "; ".join(chats)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("--peer", help="a Python that has llama-cpp-python")
    options, tally = parser.parse_args(), Tally()
    if not (models := options.source / "models").is_dir():
        parser.error(f"{options.source} has no folder named models")

    print("# Tokenizers and chat templates\n\nWritten by `reports/vocabularies.py`.\n")
    rows = [[name, check_vectors(vocabulary_file(models, name), tally)] for name in VOCABULARIES]
    print(tabulate(rows, ["llama.cpp's vocabulary", "Test vectors that match"], "github"))
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            [name, *check_family(family, models, Path(scratch), options.peer, tally)]
            for name, family in FAMILIES.items()
        ]
    headings = ["Family", "Vocabulary", "Texts with llama.cpp's ids", "Stop tokens"]
    print(f"\n{tabulate(rows, [*headings, 'Chats with the ids of transformers'], 'github')}")
    print(
        "\nA made-up vocabulary has the family's rule of splitting and its markers, with merges "
        "learnt from the\ntexts. Where that rule cuts words at a change of case, texts with such a "
        "word are left out, since\n[llama.cpp differs from the model there]"
        "(../docs/tokenizers.md#differences-from-the-libraries).\nThe templates are real."
    )
    sys.exit(0 if tally.all_match else 1)


if __name__ == "__main__":
    main()
