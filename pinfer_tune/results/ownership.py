"""Which of an output folder's files a search may replace, and which are someone else's."""

import os
from pathlib import Path

from pinfer_tune.report.writing import REPORT_NAMES, has_our_layout
from pinfer_tune.results.out_folder import check_writable
from pinfer_tune.results.subject import Subject
from pinfer_tune.results.tuned import FILE_NAME, AnyTuned, read_tuned
from pinfer_tune.results.written import WrittenFiles
from pinfer_tune.system.errors import InputError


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


def another_jobs(folder: Path, earlier: AnyTuned) -> str:
    return f"{folder / FILE_NAME} holds the config of {Subject.of(earlier)}"


def foreign_reports(folder: Path) -> list[str]:
    """The names of our reports under which the user has put a file, or edited ours."""
    written = WrittenFiles(folder)

    def is_ours(name: str) -> bool:
        # The first release kept no record. Such a report may hold edits, so saving keeps a copy.
        return written.is_unchanged(name) if written.lists(name) else has_our_layout(folder / name)

    return [name for name in REPORT_NAMES if os.path.lexists(folder / name) and not is_ours(name)]


def check_out_folder(folder: Path, subject: Subject) -> None:
    """Fails now, and not after the search, if saving would replace what is not this job's."""
    check_writable(folder)
    advice = "move it away, or give another --out"
    try:
        foreign = foreign_reports(folder)
        earlier = earlier_config(folder)
    except InputError as error:
        raise InputError(f"{error}; {advice}") from error
    if earlier and not subject.may_follow(Subject.of(earlier)):
        raise InputError(f"{another_jobs(folder, earlier)}; {advice}")
    if foreign:
        raise InputError(
            f"{folder / foreign[0]} was edited, or pinfer-tune did not write it; {advice}"
        )
