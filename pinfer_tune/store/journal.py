"""The record of how much of an unfinished store is safely on disk."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pinfer_tune.store.conversion import Tally
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, validate
from pinfer_tune.system.memo import digest

JOURNAL = "journal.json"


@dataclass(frozen=True)
class Journal:
    """The state of packing between two slabs."""

    model: str
    plan: str  # a digest of all that decides the bytes, and how they are cut into slabs
    total_bytes: int  # of records.bin and then tensors.bin
    written_bytes: int = 0  # of those, in whole pages
    tail: str = ""  # the start of the next page, in hexadecimal
    slabs: dict[str, int] = field(default_factory=dict)  # how many of each file's are done
    tally: Tally = field(default_factory=Tally)
    norm_bytes: int = 0
    norms_crc: int = 0

    def write(self, folder: Path) -> None:
        content = asdict(self)
        with atomic_file(folder / JOURNAL) as file:
            file.write(json.dumps(content | {"checksum": digest(content)}).encode())


def read_journal(folder: Path) -> Journal | None:
    """None if it is missing or damaged."""
    with suppress(InputError):
        content = read_json(folder / JOURNAL)
        if content.pop("checksum", None) == digest(content):
            return validate(Journal, content)
    return None
