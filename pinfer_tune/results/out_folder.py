"""What an output folder holds, and which of its files a search may replace."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import is_known_as
from pinfer_tune.results.bundle import bundled_model
from pinfer_tune.results.tuned import FILE_NAME, AnyTuned, Tuned, read_tuned
from pinfer_tune.results.written import WrittenFiles
from pinfer_tune.system import worker
from pinfer_tune.system.atomic import partial_file, writing_to
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.memo import weights_digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import KIB

# How each report starts, in every release so far.
_LAYOUTS = {
    "report.html": rb"<!doctype html>\n.*\n<title>pinfer-tune: ",
    "report.md": rb"# [^\n]+\n\n    [^\n]+\n\nTuned: ",
    "trials.csv": rb'\xef\xbb\xbf"trial",[^\n]*"outcome","over_default",',
}
REPORT_NAMES = tuple(_LAYOUTS)
_START_BYTES = 64 * KIB


@dataclass(frozen=True)
class Subject:
    """Which model is tuned, and for which runtime. An output folder belongs to one such pair."""

    model: str
    runtime: str | None = None  # None for our own engine
    weights: str | None = None  # a digest
    other_names: tuple[str, ...] = ()  # of its other precisions, where one is chosen

    @classmethod
    def of(cls, tuned: AnyTuned) -> "Subject":
        if isinstance(tuned, Tuned):
            others = tuple(one.model for one in tuned.precisions)
            return cls(tuned.model, None, tuned.store.weights, others)
        return cls(tuned.model, tuned.backend, tuned.runtime.weights)

    def matches(self, other: "Subject") -> bool:
        """A model stays the same when it is moved, and when its weights are replaced in place."""
        same_weights = self.weights is not None and self.weights == other.weights
        same_name = {self.model, *self.other_names} & {other.model, *other.other_names}
        return self.runtime == other.runtime and bool(same_name or same_weights)

    def may_follow(self, earlier: "Subject") -> bool:
        """Like `matches`, for a model as the user typed it. No weights are downloaded."""
        if self.runtime != earlier.runtime or self.matches(earlier):
            return self.matches(earlier)
        if self.runtime:
            return Subject(self.model, self.runtime, weights_digest(self.model)).matches(earlier)
        return worker.call(partial(_is_same_model, self.model, earlier))

    def __str__(self) -> str:
        return f"{self.model} with {self.runtime}" if self.runtime else self.model


def _is_same_model(model: str, earlier: Subject) -> bool:
    """For a worker, which keeps the readers' libraries out of the search's process."""
    model = registry.resolve(model, Reporter())
    reader = registry.reader(model)
    description = reader.describe(model)
    if description.name in (earlier.model, *earlier.other_names):
        return True
    is_local = os.path.exists(user_path(model))  # noqa: PTH110 (Path's raises for long names)
    return is_local and is_known_as(reader.weights(description), earlier.weights or "")


def confirmed_in(folder: Path) -> AnyTuned | None:
    with suppress(InputError):
        if (tuned := read_tuned(folder / FILE_NAME)).search.confirmed:
            return tuned
    return None


def outranks(earlier: AnyTuned, newer: AnyTuned) -> bool:
    """Whether a confirmed config stays, since a newer result of its study has less evidence."""
    if not earlier.search.confirmed or earlier.search.study != newer.search.study:
        return False
    pairs = newer.search.unproven.pairs if newer.search.unproven else 0
    weaker = not newer.speedup.pairs and pairs < earlier.speedup.pairs
    return weaker or not newer.search.confirmed


def check_writable(folder: Path) -> None:
    """Fails now, not after the slow work."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write to {folder}: it is a file, and --out needs a folder")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with writing_to(folder), partial_file(folder) as file:
        os.write(file.fileno(), b"\n")
        os.fsync(file.fileno())
    for path in created:
        with suppress(OSError):
            path.rmdir()


def _has_our_layout(path: Path) -> bool:
    """Whether a file that has a report's name also starts like that report."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(_LAYOUTS[path.name], file.read(_START_BYTES), re.DOTALL))


def earlier_config(folder: Path) -> AnyTuned | None:
    """The config that is there. Anything else under its name raises InputError."""
    if not os.path.lexists(path := folder / FILE_NAME):
        return None
    if not path.is_file():
        raise InputError(f"{path} is not a regular file")
    try:
        return read_tuned(path)
    except InputError as error:
        raise InputError(f"{path} is no config that this release can read ({error})") from error


def held_by(folder: Path, earlier: AnyTuned) -> str:
    return f"{folder / FILE_NAME} holds the config of {Subject.of(earlier)}"


def foreign_reports(folder: Path) -> list[str]:
    """The names of our reports under which the user has put a file, or edited ours."""
    written = WrittenFiles(folder)

    def is_ours(name: str) -> bool:
        # The first release kept no record. Such a report may hold edits, so saving keeps a copy.
        return written.is_unchanged(name) if written.lists(name) else _has_our_layout(folder / name)

    return [name for name in REPORT_NAMES if os.path.lexists(folder / name) and not is_ours(name)]


def _check_not_a_bundle_of_other_files(folder: Path, subject: Subject) -> None:
    """A bundle's config always runs on the bundle's own copy of the weights."""
    if (own := bundled_model(folder)) and user_path(subject.model).resolve() not in (
        folder.resolve(),
        own.resolve(),
    ):
        raise InputError(
            f"{folder} is a bundle; tune the bundle itself, or give another --out and export that"
        )


def check_out_folder(folder: Path, subject: Subject) -> None:
    """Fails now, and not after the search, if saving would replace what is not this job's."""
    check_writable(folder)
    _check_not_a_bundle_of_other_files(folder, subject)
    advice = "move it away, or give another --out"
    try:
        foreign = foreign_reports(folder)
        earlier = earlier_config(folder)
    except InputError as error:
        raise InputError(f"{error}; {advice}") from error
    if earlier and not subject.may_follow(Subject.of(earlier)):
        raise InputError(f"{held_by(folder, earlier)}; {advice}")
    if foreign:
        raise InputError(
            f"{folder / foreign[0]} was edited, or pinfer-tune did not write it; {advice}"
        )
