"""Writes a search's result into its output folder, and loses nothing that was there."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from pinfer_tune.engine.profile import Profile
from pinfer_tune.results.out_folder import (
    REPORT_NAMES,
    Subject,
    earlier_config,
    foreign_reports,
    held_by,
)
from pinfer_tune.results.tuned import FILE_NAME, AnyTuned, Tuned
from pinfer_tune.results.written import WrittenFiles, sha256_of
from pinfer_tune.system.atomic import copy_file, writing_to
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.files import MAX_SETTINGS_BYTES, read_text
from pinfer_tune.system.progress import Reporter


def _new_folder(parent: Path, stem: str) -> Path:
    folders = (parent / f"{stem}-{number}" for number in count(1))
    folder = next(folder for folder in folders if not os.path.lexists(folder))
    with writing_to(folder):
        folder.mkdir(parents=True)
    return folder


def _named_files(tuned: AnyTuned | None) -> list[str]:
    names = (tuned.profile, tuned.calibration) if isinstance(tuned, Tuned) else ()
    return [name for name in names if name]


def _keep_earlier(
    folder: Path, earlier: AnyTuned | None, tuned: AnyTuned, reports: Iterable[str]
) -> Path | None:
    """Copies the old result to a new folder, unless it is this study's own, and unchanged."""
    written = WrittenFiles(folder)
    replaced = [name for name in (*reports, FILE_NAME) if (folder / name).is_file()]
    same_study = earlier and earlier.search.study == tuned.search.study
    if not replaced or (same_study and all(map(written.is_unchanged, replaced))):
        return None
    kept = _new_folder(folder, "earlier")
    for name in (*_named_files(earlier), *replaced):
        if (folder / name).is_file():
            copy_file(folder / name, kept / name)
    return kept


def _is_named_by_a_config(folder: Path, name: str) -> bool:
    """The user may have kept a copy of tuned.json beside it, under another name."""
    for path in filter(Path.is_file, folder.glob("*.json")):
        with suppress(InputError):
            if name in read_text(path, max_bytes=MAX_SETTINGS_BYTES):
                return True
    return False


def _hide_text(earlier: AnyTuned | None, tuned: AnyTuned, kept: Path) -> None:
    """A profile of the first release may hold the user's --text, which the new one never does."""
    if not (isinstance(earlier, Tuned) and isinstance(tuned, Tuned)) or earlier.schema_version > 1:
        return
    old, new = Profile(kept / earlier.profile), Profile(kept.parent / tuned.profile)
    with suppress(InputError):  # a profile that is missing or damaged stays as it is
        if old.evaluation() != new.evaluation():
            old.copy_with_text_of(new, old.path)


def _remove_unused(folder: Path, names: Iterable[str]) -> None:
    """A file that we wrote has its digest in its name. An edited config may name any other."""
    for name in names:
        digest = sha256_of(folder / name)
        if digest and digest[:16] in name and not _is_named_by_a_config(folder, name):
            (folder / name).unlink()


def _write_config(tuned: AnyTuned, files: Mapping[str, Path], folder: Path) -> None:
    """Its files come first, so the folder is always deployable. Each is named by its digest."""
    for name, path in files.items():
        copy_file(path, folder / name)
    WrittenFiles(folder).write(FILE_NAME, tuned.model_dump_json(indent=2).encode() + b"\n")


def save_result(
    folder: Path,
    tuned: AnyTuned,
    files: Mapping[str, Path],
    render_report: Callable[[Path], Mapping[str, bytes]],
    reporter: Reporter,
) -> None:
    """`files` are copied beside the config. `render_report` gives the report's files for a folder.

    The folder was checked before the search. Whatever has come in the way since then stays, and
    the result goes to a new folder inside it.
    """

    def save_elsewhere() -> Path:
        other = _new_folder(folder, "result")
        _write_config(tuned, files, other)
        for name, content in render_report(other).items():
            WrittenFiles(other).write(name, content)
        return other

    try:
        earlier, foreign = earlier_config(folder), foreign_reports(folder)
        if earlier and not Subject.of(tuned).may_follow(Subject.of(earlier)):
            raise InputError(held_by(folder, earlier))
    except InputError as error:
        raise RunError(f"the result is in {save_elsewhere()}, since {error}") from error

    reports = [name for name in REPORT_NAMES if name not in foreign]
    if kept := _keep_earlier(folder, earlier, tuned, reports):
        reporter.note(f"The earlier result is kept in {kept}.")
    _write_config(tuned, files, folder)
    if kept:
        _hide_text(earlier, tuned, kept)
    _remove_unused(folder, _named_files(earlier))
    contents = render_report(folder)
    for name in reports:
        WrittenFiles(folder).write(name, contents[name])
    if foreign:
        names, elsewhere = " and ".join(foreign), save_elsewhere()
        reporter.note(
            f"Warning: left {names} in {folder} as you wrote it. The whole result, with its "
            f"reports, is also in {elsewhere}."
        )
