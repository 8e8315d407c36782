"""A checkpoint's files, in a folder or on the hub."""

import logging
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pinfer_tune.errors import InputError
from pinfer_tune.files import user_path
from pinfer_tune.memo import remembered

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ADAPTER = "adapter_config.json"


class Source:
    """What is already downloaded is used as it is, without the network."""

    def __init__(self, model: str) -> None:
        folder = user_path(model)
        self._revision: str | None = None
        if model and os.path.isdir(folder):  # noqa: PTH112 (Path's raises for long names)
            self.name, self._folder = str(folder.resolve()), folder.resolve()
        elif _HUB_NAME.fullmatch(model):
            self.name = model
            self._folder = _snapshot(model) or self._first_download().parent
            self._revision = self._folder.name  # so that all files come from one commit
        else:
            raise InputError(f"the model {model!r} is neither a folder nor a Hugging Face name")

    def _first_download(self) -> Path:
        try:
            return self._download("config.json")
        except InputError as error:
            if _cause(error) == "HTTP 404":
                with suppress(InputError):
                    return self._download(_ADAPTER)
            raise

    def refuse_adapter(self) -> None:
        if self.find(_ADAPTER):
            raise InputError(
                f"{self.name} is a LoRA adapter, not a whole model; merge it first, with peft's "
                "AutoPeftModelForCausalLM.from_pretrained(...).merge_and_unload(), then "
                "save_pretrained() the result and its tokenizer"
            )

    def config(self) -> Path:
        if not self.find("config.json"):
            self.refuse_adapter()
            if gguf := min(self._folder.glob("*.gguf"), default=None):
                raise InputError(f"{self.name} has no config.json; name a file, such as {gguf}")
        return self.file("config.json")

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise InputError(f"{self.name} has no {name}")

    def find(self, name: str) -> Path | None:
        if (self._folder / name).is_file():
            return self._folder / name
        return self._download(name) if name in self._hub_files else None

    @cached_property
    def _hub_files(self) -> list[str]:
        def ask() -> str:
            from huggingface_hub import list_repo_files

            return "\n".join(list_repo_files(self.name, revision=self._revision))

        if self._revision is None:
            return []
        try:
            return remembered(("hub files", self.name, self._revision), ask).splitlines()
        except Exception:  # offline, the downloaded files are all there is
            return []

    def _download(self, name: str) -> Path:
        import huggingface_hub as hub
        from huggingface_hub.errors import GatedRepoError

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated; accept its terms on Hugging Face, then run `hf auth login`"
            ) from error
        except Exception as error:  # the hub's own, its HTTP client's, or the disk's
            if self._revision is None:
                raise InputError(
                    f"the model {self.name!r} is not a folder, and Hugging Face did not supply it "
                    f"({_cause(error)}); check the name and the connection"
                ) from error
            raise InputError(f"cannot download {name} of {self.name}: {_cause(error)}") from error


def _snapshot(name: str) -> Path | None:
    """The downloaded main branch, found without the hub's client, which is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError):
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        if (folder / "config.json").is_file():
            return folder
    return None


def _cause(error: BaseException) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"HTTP {status}"
    if error.__cause__:
        return _cause(error.__cause__)
    return str(getattr(error, "strerror", None) or error).partition("\n")[0] or type(error).__name__
