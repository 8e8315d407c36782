"""A checkpoint's files, in a folder or on the hub."""

import os
from pathlib import Path

from pinfer_tune.plugins.huggingface import hub, transfer
from pinfer_tune.plugins.huggingface.listing import Listing
from pinfer_tune.plugins.huggingface.shards import WEIGHT_FILES, local_shards

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, user_path

_ADAPTER, _HADAMARD = "adapter_config.json", "hadamard_packing.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
# A file is not needed where tokenizer_config.json has one of these keys in its place.
_REPLACING_KEYS = {
    "chat_template.jinja": ("chat_template",),
    "special_tokens_map.json": ("eos_token", "added_tokens_decoder"),
    "added_tokens.json": ("added_tokens_decoder",),
}


def local_folder(model: str) -> Path | None:
    """Where the model's files are on this machine, if anywhere."""
    if model and os.path.isdir(folder := user_path(model)):  # noqa: PTH112 (for long names)
        return folder.resolve()
    return hub.downloaded_folder(name) if (name := hub.checkpoint_name(model)) else None


class Source:
    """What is already downloaded is used as it is, without the network."""

    def __init__(self, model: str) -> None:
        folder = user_path(model)
        self._commit: hub.Commit | None = None
        if model and os.path.isdir(folder):  # noqa: PTH112 (Path's raises for long names)
            self.name, self.folder = str(folder.resolve()), folder.resolve()
        elif name := hub.checkpoint_name(model):
            self.folder = hub.downloaded_folder(name) or hub.start_download(name)
            self.name = name.repository + (f"@{self.folder.name}" if name.revision else "")
            self._commit = hub.Commit(name.repository, self.folder)
        else:
            raise InputError(f"the model {model!r} is neither a folder nor a Hugging Face name")

    def refuse_adapter(self) -> None:
        if self.find(_ADAPTER):
            raise InputError(
                f"{self.name} is a LoRA adapter, not a whole model; merge it first, with peft's "
                "AutoPeftModelForCausalLM.from_pretrained(...).merge_and_unload(), then "
                "save_pretrained() the result and its tokenizer"
            )

    def refuse_changes_to_weights(self) -> None:
        """Some files beside the weights say that these are not to be used as they are."""
        if self.surely_has(_HADAMARD):
            raise InputError(f"{self.name}: rotated weights ({_HADAMARD}) are not supported")
        if self.surely_has(_ADAPTER) and any(map(self.surely_has, _ADAPTER_WEIGHTS)):
            raise InputError(
                f"{self.name} holds a LoRA adapter ({_ADAPTER}), which transformers would add to "
                "the weights; merge it first, or give a folder without it"
            )

    def config(self) -> Path:
        if not self.find("config.json"):
            self.refuse_adapter()
            if gguf := min(self.folder.glob("*.gguf"), default=None):
                raise InputError(f"{self.name} has no config.json; name a file, such as {gguf}")
        return self.file("config.json")

    def file(self, name: str) -> Path:
        if self._is_here(name):
            return self.folder / name
        if self._commit and self._commit.has(name) is not False:
            return self._commit.download(name)
        raise InputError(f"{self.name} has no {name}")

    def files(self, names: list[str]) -> list[Path]:
        """Those that are missing are one download, so there must be room for all of them."""
        absent = [name for name in names if not self._is_here(name)]
        if absent and (listing := self.listing()):
            transfer.download(listing, [name for name in absent if name in listing.files])
        return [self.file(name) for name in names]

    def listing(self) -> Listing | None:
        """None for a folder, and where the hub does not give the files' sizes and digests."""
        return self._commit.listing if self._commit else None

    def find(self, name: str) -> Path | None:
        """None if the model has no such file. Raises if it may have one that cannot be fetched."""
        if self.surely_has(name):
            return self.file(name)
        if not self._commit or self._commit.has(name) is False or self._can_do_without(name):
            return None
        try:
            return self._commit.download(name)
        except hub.NotOnHubError:
            return None
        except InputError as error:
            raise InputError(
                f"{error}; it is not downloaded, and the model may need it. Try again online, "
                f"or if the download is complete, give its folder as the model: {self.folder}"
            ) from error

    def _is_here(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def surely_has(self, name: str) -> bool:
        return self._is_here(name) or bool(self._commit and self._commit.has(name))

    def _can_do_without(self, name: str) -> bool:
        """Whether the downloaded files are enough, where the hub cannot say if it has this one."""
        has_weights = bool(local_shards(self.folder))
        if has_weights and self._is_here(".gitattributes"):
            return True  # only a download of the whole repository fetches that file
        if name in WEIGHT_FILES:
            return has_weights
        if name in _TOKENIZERS:
            return any(map(self._is_here, _TOKENIZERS))
        if name == "added_tokens.json" and self._is_here("tokenizer.json"):
            return True
        if name == "chat_template.json":
            return True  # an image processor's file, which transformers' tokenizers never fetch
        if name in _REPLACING_KEYS and self._is_here("tokenizer_config.json"):
            settings = read_json(self.folder / "tokenizer_config.json")
            return any(settings.get(key) is not None for key in _REPLACING_KEYS[name])
        return False
