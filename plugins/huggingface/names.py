"""The ways in which people write the name of a model on the hub."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

_WORD = r"\w[\w.-]*"
_REVISION = rf"{_WORD}(?:/{_WORD})*"
_SITE = re.compile(r"hf://|(https?://([^/]*@)?)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_NAMES = (
    rf"(?P<repository>{_WORD}(/{_WORD})?)(@(?P<revision>{_REVISION}))?",
    rf"(?P<repository>{_WORD}/{_WORD})(@(?P<revision>{_REVISION}))?:(?P<tag>[^@]+|.+\.gguf)",
    rf"(?P<repository>{_WORD}/{_WORD}):(?P<tag>[^@]+)@(?P<revision>{_REVISION})",
)
_PAGE = re.compile(
    rf"(?P<repository>{_WORD}/{_WORD})"
    r"(/(tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<path>.+))?",
    re.ASCII,
)
_CHECKPOINT_FILES = (".json", ".safetensors", ".bin", ".md")


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None  # None for the main branch
    tag: str | None = None  # which GGUF: its type, such as Q4_K_M, or its path

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repository + revision + (f":{self.tag}" if self.tag else "")


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def is_link(model: str) -> bool:
    """Whether the name itself says that it is the hub's."""
    return bool(_SITE.match(model))


def _from_link(link: str) -> str:
    """A link's part after the site, written as a name."""
    address, _, query = link.partition("#")[0].partition("?")
    if not (page := _PAGE.fullmatch(address.rstrip("/"))):
        return address
    path = unquote(page["path"] or "") or parse_qs(query).get("show_file_info", [""])[0]
    tag = None if path.endswith(_CHECKPOINT_FILES) else path
    return str(HubName(page["repository"], unquote(page["revision"] or ""), tag))


def parse_name(model: str) -> HubName | None:
    if site := _SITE.match(model):
        model = _from_link(model[site.end() :])
    for pattern in _NAMES:
        if found := re.fullmatch(pattern, model, re.ASCII):
            revision = None if found["revision"] == "main" else found["revision"]
            return HubName(found["repository"], revision, found.groupdict().get("tag"))
    return None
