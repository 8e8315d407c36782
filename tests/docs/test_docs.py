"""Runs the code in README.md and docs/, and follows their links.

Each page's `sh` and `python` blocks run in order, in a copy of `stand_ins`. A block that cannot run
offline has `<!-- needs: the reason -->` on the line before it, and is only parsed.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise, takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
from gguf_files import convert
from markdown_it import MarkdownIt
from relu_models import relu_llama
from repository import Repository
from support import TEMPLATE, cli, make_checkpoint, need

from pinfer_tune.cli.main import cli as commands
from pinfer_tune.deploy.texts import builtin_texts

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MARKDOWN = MarkdownIt("commonmark").enable("table")
NOT_CODE = {"", "json", "text", "toml", "yaml"}
DEFAULT_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8000")
HANG_S = 900

# Searches are cut short, and no timing is a regression.
# A server takes a free port, and runs until its page ends.
SHELL_PRELUDE = """
pinfer-tune() {
    case $1 in
    run) command pinfer-tune "$@" --time 1s ;;
    gate) command pinfer-tune "$@" --threshold 100000% ;;
    serve)
        exec 3< <(exec pinfer-tune "$@" --port 0)
        echo $! >>.servers
        read -r _ _ url <&3
        echo "$url" >.url ;;
    *) command pinfer-tune "$@" ;;
    esac
}
"""
PYTHON_PRELUDE = """
def _shorten():
    import pinfer_tune
    tune = pinfer_tune.tune
    pinfer_tune.tune = lambda *args, **options: tune(*args, **options | {"time_s": 1})
_shorten()
"""
RUNNERS = {
    "sh": (["bash", "-e", "-o", "pipefail", "-c"], SHELL_PRELUDE),
    "python": ([sys.executable, "-c"], PYTHON_PRELUDE),
}


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    opted_out: bool


def parse(page):
    return MARKDOWN.parse(page.read_text())


def inline(page):
    return [child for token in parse(page) for child in token.children or ()]


def blocks(page):
    lines = ["", *page.read_text().splitlines()]
    return [
        Block(
            f"{page.name}:{token.map[0] + 1}",
            token.info,
            token.content,
            opted_out=bool(re.fullmatch(r"\s*<!-- needs: \S.* -->", lines[token.map[0]])),
        )
        for token in parse(page)
        if token.type == "fence" and token.info not in NOT_CODE
    ]


def runnable(page):
    return [block for block in blocks(page) if not block.opted_out]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def add_a_merge(writer):
    """llama.cpp needs one. Its result takes the place of a padding token."""
    keys = writer.kv_data[0]
    keys["tokenizer.ggml.tokens"].value[-2] = "<e"
    keys["tokenizer.ggml.token_type"].value[-2] = 1
    writer.add_token_merges(["< e"])


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """What the pages take for granted, under the names that they use."""
    folder = tmp_path_factory.mktemp("stand-ins")
    model = relu_llama(folder / "MODEL", intermediate_size=256)  # every selector and exporter works
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    setup = ["--context", 256, "--memory", "1GiB", "--max-kl", 0, "--set", "threads=1"]
    cli("run", model, *setup, "--trials", 2, "--time", "5s", "--out", folder / "tuned")

    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    granite = "ibm-granite/granite-3.1-1b-a400m-instruct"
    make_checkpoint(folder / granite, "granitemoe", **sizes | heads)
    checkpoint = make_checkpoint(tmp_path_factory.mktemp("gguf"), **sizes | heads)
    shutil.copy(convert(checkpoint), folder / "granite-3.1-1b-a400m-instruct-Q4_K_M.gguf")
    shutil.copy(convert(checkpoint, edit=add_a_merge), folder / "model.gguf")

    shutil.copytree(ROOT / "tests/formats/1/replay", folder / "t5-replay")
    (folder / "mine.txt").write_text(builtin_texts().evaluation)
    suite = "def test_sum(benchmark):\n    benchmark(sum, range(100))\n"
    for _ in range(2):
        Repository(folder / "project").commit({"benchmarks/test_sum.py": suite})
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / ".venv/bin/activate").touch()
    if server := shutil.which("llama-server"):
        (folder / "llama.cpp/build").mkdir(parents=True)
        (folder / "llama.cpp/build/bin").symlink_to(Path(server).parent)
    return folder


@pytest.fixture
def scratch(stand_ins, tmp_path):
    folder = shutil.copytree(stand_ins, tmp_path / "page", symlinks=True)
    (folder / ".servers").touch()
    yield folder
    for pid in (folder / ".servers").read_text().split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def run(block, folder):
    code, (runner, prelude) = block.code, RUNNERS[block.language]
    if DEFAULT_ADDRESS.search(code):
        assert (folder / ".url").exists(), f"{block.place} asks a server that its page never starts"
        code = DEFAULT_ADDRESS.sub(urlsplit((folder / ".url").read_text()).netloc, code)
    env = os.environ | {
        "HOME": str(folder),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
        "OPENBLAS_NUM_THREADS": "1",  # on a busy machine, more only wait for each other
    }
    log = folder / ".log"  # a server would hold a pipe open
    with log.open("a") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        command = [*runner, prelude + code]
        with subprocess.Popen(command, cwd=folder, env=env, process_group=0, **streams) as child:
            try:
                child.wait(HANG_S)
            finally:
                if child.returncode is None:
                    os.killpg(child.pid, signal.SIGKILL)
    output = log.read_text(errors="replace")[-4000:]
    assert child.returncode == 0, f"{block.place} failed:\n{block.code}\n{output}"


@each([page for page in PAGES if runnable(page)])
def test_the_blocks_run(page, scratch):
    if any("ibm-granite/" in block.code for block in runnable(page)):
        shutil.rmtree(scratch / "tuned")  # the page makes its own, which another model's would stop
    for block in runnable(page):
        if re.search(r"--(runtime|to) llama\.cpp", block.code):
            need(shutil.which("llama-server"), "needs llama-server on PATH")
        run(block, scratch)


def invocations(script):
    """The arguments of each `pinfer-tune` in it."""
    for line in script.replace("\\\n", " ").splitlines():
        if "pinfer-tune " in line:
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words = iter(lexer)
            for word in words:
                if Path(word).name == "pinfer-tune":
                    yield list(takewhile(lambda word: word.strip("();<>|&") or not word, words))


def check_invocation(arguments):
    command = commands
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        command = command.get_command(click.Context(command), name)
        assert command, f"no command {name!r}"
    # The parser alone, since the options' callbacks read files.
    _, extra, _ = command.make_parser(click.Context(command)).parse_args(list(arguments))
    assert not extra, f"{command.name} does not take {extra}"


@each(PAGES)
def test_the_code_parses_and_names_real_commands_and_options(page):
    scripts = [token.content for token in inline(page) if token.type == "code_inline"]
    for block in blocks(page):
        assert block.language in RUNNERS, f"{block.place}: use one of {[*RUNNERS, *NOT_CODE]}"
        if block.language == "python":
            compile(block.code, block.place, "exec")
        else:
            subprocess.run(["bash", "-n", "-c", block.code], check=True)
            scripts.append(block.code)
    for script in scripts:
        for arguments in invocations(script):
            check_invocation(arguments)


@pytest.mark.parametrize(
    "line",
    [
        "pinfer-tune tune MODEL",
        "pip install . && pinfer-tune run MODEL \\\n --memroy 1G  # a comment",
        ".venv/bin/pinfer-tune bench tuned/ more | cat",
    ],
)
def test_a_wrong_command_is_noticed(line):
    (arguments,) = invocations(line)
    with pytest.raises((AssertionError, click.UsageError)):
        check_invocation(arguments)


def anchors(page):
    """As GitHub makes them."""
    found = set()
    for opening, heading in pairwise(parse(page)):
        if opening.type == "heading_open":
            title = "".join(child.content for child in heading.children).lower()
            slug = re.sub(r"[^\w -]", "", title).replace(" ", "-")
            names = (f"{slug}-{n}" if n else slug for n in count())
            found.add(next(name for name in names if name not in found))
    return found


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


@each(PAGES)
def test_the_links_resolve(page):
    links = [token.attrs.get("href") or token.attrs.get("src") for token in inline(page)]
    assert [link for link in links if link and not resolves(page, link)] == []
