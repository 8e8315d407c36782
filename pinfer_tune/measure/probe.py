"""The memory of the bare process, which must be measured before a memory plan can be made."""

import importlib
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.prompts import Prompt
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.system import worker
from pinfer_tune.system.memo import file_digest, remembered
from pinfer_tune.system.process import peak_rss_bytes, rss_bytes
from pinfer_tune.system.units import MIB, round_up

_ANY_CONTEXT = 1024


def load_as_deployed(tokenizer: Path | None) -> Tokenizer | None:
    """Loads all that `generate` holds beside the engine. The caller keeps the result alive."""
    for module in ("main", "generate", "bench", "serve"):
        importlib.import_module(f"pinfer_tune.cli.{module}")
    importlib.import_module("psutil")
    registry.plugins()
    if not tokenizer:
        return None
    loaded = Tokenizer(tokenizer, TextConfig(chat_template="{{ messages }}"), sys.maxsize)
    loaded.streamer(loaded.encode_prompt(Prompt("Hello", chat=True), _ANY_CONTEXT))(0)
    return loaded


def _footprint(tokenizer: Path | None) -> str:
    held = load_as_deployed(tokenizer)
    sizes = [round_up(size + MIB // 2, MIB) for size in (rss_bytes(), peak_rss_bytes())]
    del held
    return " ".join(map(str, sizes))


def process_footprint(tokenizer: Path | None) -> tuple[int, int]:
    """The bytes that a process holds before its engine opens, and its peak until then.

    It is measured once for each installation, so that the same budget gives the same plan.
    """
    libraries = [version(name) for name in ("numpy", "pydantic", "tokenizers")]
    packages = [plugin.package for plugin in registry.plugins()]
    installation = (sys.executable, sys.version, libraries, packages)
    key = ("footprint", *installation, tokenizer and file_digest(tokenizer))
    held, peak = remembered(key, lambda: worker.call(partial(_footprint, tokenizer))).split()
    return int(held), int(peak)
