"""Which of a repository's GGUF files a tag stands for."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from pinfer_tune.plugins.gguf.paths import part_paths

from pinfer_tune.system.errors import InputError

DEFAULT_TAG = "latest"  # what Ollama and llama.cpp call the lack of a tag
_PREFERRED = ("Q4_K_M", "Q8_0")  # by llama.cpp, which otherwise takes the first model
# No models: projectors for images, draft heads, and importance matrices.
_SIDE_FILE = re.compile(r"(?i:mmproj)|(mtp|dflash|eagle3|dspark)-|^imatrix|\.imatrix\.gguf$")
# A whole model may be called so too, but then all of its repository's files are.
_DRAFT = re.compile(r"(^|[-._/])(draft|mtp)[-._/]", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|(?:B?F|FP|MXFP|NVFP)\d+\w*)(?=[-./])", re.IGNORECASE
)
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def parts_of(path: str) -> list[str]:
    return [part.as_posix() for part in part_paths(Path(path))]


def _first_parts(paths: Iterable[str]) -> list[str]:
    return sorted({parts_of(path)[0] for path in paths if _ENDING.search(path)})


def _is_side_file(path: str) -> bool:
    """A quantised model may have imatrix in its name, for how it was made."""
    name = Path(path).name
    return bool(_SIDE_FILE.search(name)) or ("imatrix" in name and "Q" not in type_of(path))


def models(paths: Iterable[str]) -> list[str]:
    """The first part of each model among these files."""
    found = [path for path in _first_parts(paths) if not _is_side_file(path)]
    return [path for path in found if not _DRAFT.search(path)] or found


def type_of(path: str) -> str:
    """Such as UD-Q4_K_XL. The last one in a path is the file's own."""
    return str((_TYPE.findall(path) or [""])[-1]).upper()


def _has_word(path: str, word: str) -> bool:
    """F16 is not a word of BF16, nor Q4_K of Q4_K_M."""
    return bool(re.search(rf"(^|[-./]){re.escape(word)}[-./]", path, re.IGNORECASE))


def tags(paths: Iterable[str]) -> list[str]:
    """A tag for each model: its type, or its path where the type does not tell it apart."""
    types = {path: type_of(path) for path in models(paths)}
    taken = list(types.values())
    return [kind if kind and taken.count(kind) == 1 else path for path, kind in types.items()]


def _called(tag: str, paths: Collection[str]) -> list[list[str]]:
    """The models that a tag may stand for, from the strictest reading of it to the loosest."""
    whole, stem = models(paths), _ENDING.sub("", tag)
    files = _first_parts(paths) if stem != tag else whole  # a full name gets even a side file
    stems = {path: _ENDING.sub("", path) for path in files}
    return [
        [path for path in files if stems[path] == stem],
        [path for path in files if stems[path].lower() == stem.lower()],
        [path for path in files if Path(stems[path]).name.lower() == stem.lower()],
        [path for path in whole if type_of(path) == tag.upper()],
        [path for path in whole if _has_word(path, tag)],
    ]


def choose(
    repository: str, tag: str | None, paths: Collection[str], *, by_word: bool = True
) -> str | None:
    """The first part of the model, or None if no file fits. An ambiguous tag is refused.

    Without `by_word`, it takes only what no other file of the repository could fit better.
    """
    if tag is None or tag.lower() == DEFAULT_TAG:
        whole = models(paths)
        preferred = [path for kind in _PREFERRED for path in whole if _has_word(path, kind)]
        return next(iter(preferred + whole), None)
    found = next(filter(None, _called(tag, paths)[: None if by_word else -1]), [])
    if len(found) > 1:
        raise InputError(
            f"{repository}:{tag} may be any of {len(found)} files; give one of these as the tag: "
            + ", ".join(found)
        )
    return found[0] if found else None
