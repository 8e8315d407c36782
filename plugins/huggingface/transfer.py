"""Reads ranges of the hub's files, and downloads whole ones into its cache.

The hub's own download starts afresh once its process has ended, which is too costly for weights.
So this one uses the client's session, cache layout and locks, and keeps its partial file.
"""

import errno
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pinfer_tune.plugins.huggingface.cache import cache_root, folder_name, repository_folder
from pinfer_tune.plugins.huggingface.client import UnreachableError, client, refusal
from pinfer_tune.plugins.huggingface.listing import Listing

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import GIB, MIB, format_size

_REQUEST_BYTES = GIB  # the hub does not send its largest files in one answer
_WAITS_S = (0.1, 0.5, 1, 2, 4)  # before each further try; one that brings bytes starts these anew
_SHOW_EVERY_S = 0.2
_SHA256_DIGITS = 64
_ELSEWHERE = "make room, or set HF_HUB_CACHE to a folder on another disk"

# By the hub's address of a file: the signed link that it led to. The hub limits how often it is
# asked, and a checkpoint that is packed as it downloads takes thousands of ranges.
_links: dict[str, str] = {}


@contextmanager
def _response(url: str, wanted: str) -> Iterator[Any]:
    hub, ranged = client(), {"Range": wanted, "Accept-Encoding": "identity"}
    session, timeout_s = hub.get_session(), hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    if link := _links.get(url):
        with session.stream("GET", link, headers=ranged, timeout=timeout_s) as response:
            if response.status_code == 206:  # or else it has expired
                yield response
                return
    # The session drops the token where it follows a redirect to another host.
    headers = hub.utils.build_hf_headers() | ranged
    with session.stream("GET", url, headers=headers, timeout=timeout_s) as response:
        hub.utils.hf_raise_for_status(response)
        if response.url.host != urlsplit(url).hostname:
            _links[url] = str(response.url)
        yield response


def _request(listing: Listing, path: str, start: int, stop: int, exact: bool) -> Iterator[bytes]:
    """The bytes from `start` on, as far as one answer brings them."""
    url = client().hf_hub_url(listing.repository, path, revision=listing.commit)
    wanted = f"{start}-{min(stop, start + _REQUEST_BYTES) - 1}"
    with _response(url, f"bytes={wanted}") as response:
        answered = f"bytes {wanted}/{listing.files[path].size_bytes}"
        if exact and response.headers.get("Content-Range") != answered:
            raise InputError(
                f"the server does not send parts of {path}, so {listing.repository} has to be "
                f"downloaded whole; {_ELSEWHERE}"
            )
        at = start if response.status_code == 206 else 0  # a mirror may ignore the range
        for piece in response.iter_bytes():
            if part := piece[max(start - at, 0) : stop - at]:
                yield part
            if (at := at + len(piece)) >= stop:
                return
    if at <= start:
        raise ConnectionError(f"{path} is shorter than it is listed as")


def read_range(
    listing: Listing, path: str, start: int, stop: int, *, exact: bool = False
) -> Iterator[bytes]:
    """These bytes of a file, in pieces. After a cut connection, it goes on where it was.

    With `exact`, a server that answers with anything but that range is refused.
    """
    waits_s = iter(_WAITS_S)
    while start < stop:
        try:
            for piece in _request(listing, path, start, stop, exact):
                start, waits_s = start + len(piece), iter(_WAITS_S)
                yield piece
        except InputError:
            raise
        except Exception as error:  # the hub's own, or its HTTP client's
            failure = refusal(error, listing.repository, listing.commit)
            may_pass = (
                isinstance(failure, UnreachableError) and not client().constants.HF_HUB_OFFLINE
            )
            if not may_pass or (wait_s := next(waits_s, None)) is None:
                raise failure from None
            time.sleep(wait_s)


def _blob(listing: Listing, path: str) -> Path:
    return repository_folder(listing.repository) / "blobs" / listing.files[path].blob


def _partial(blob: Path) -> Path:
    return blob.with_suffix(".incomplete")


def missing_bytes(listing: Listing, paths: Sequence[str]) -> int:
    """What is still to be downloaded of these files."""

    def held_bytes(path: str) -> int:
        for file in (listing.snapshot / path, blob := _blob(listing, path), _partial(blob)):
            with suppress(OSError):
                return file.stat().st_size
        return 0

    return sum(max(listing.files[path].size_bytes - held_bytes(path), 0) for path in paths)


@contextmanager
def _locked(listing: Listing, path: str, reporter: Reporter) -> Iterator[None]:
    """The lock that the hub's client and llama.cpp take for the same file."""
    folder = cache_root() / ".locks" / folder_name(listing.repository)
    folder.mkdir(parents=True, exist_ok=True)
    lock = folder / f"{listing.files[path].blob}.lock"
    try:
        with client().utils.WeakFileLock(lock, timeout=1):
            pass
    except TimeoutError:
        reporter.note(f"Waiting for another process, which is downloading {path}.")
    with client().utils.WeakFileLock(lock):
        yield


def _fetch_blob(listing: Listing, path: str, advance: Callable[[int], None]) -> None:
    listed, partial = listing.files[path], _partial(blob := _blob(listing, path))
    in_git = hashlib.sha1(b"blob %d\0" % listed.size_bytes, usedforsecurity=False)
    digest = hashlib.sha256() if len(listed.blob) == _SHA256_DIGITS else in_git
    blob.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("a+b") as file:
        file.seek(0)
        while piece := file.read(MIB):
            digest.update(piece)
        for piece in read_range(listing, path, file.tell(), listed.size_bytes):
            file.write(piece)
            file.flush()
            digest.update(piece)
            advance(len(piece))
        os.fsync(file.fileno())
    if digest.hexdigest() != listed.blob:
        partial.unlink()
        raise InputError(
            f"{path} of {listing.repository} arrived with a wrong checksum, and was deleted; "
            "run the command again"
        )
    partial.replace(blob)


def _link(blob: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)  # one whose blob was deleted
    try:
        link.symlink_to(os.path.relpath(blob, link.parent))
    except OSError:  # a file system without links, such as exFAT
        blob.replace(link)


@contextmanager
def _progress(reporter: Reporter, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    done_bytes, due = 0, 0.0
    with reporter.task(label) as update:

        def advance(size_bytes: int) -> None:
            nonlocal done_bytes, due
            done_bytes += size_bytes
            if time.monotonic() >= due:
                due = time.monotonic() + _SHOW_EVERY_S
                amounts = f"{format_size(done_bytes)} of {format_size(total_bytes)}"
                update(done_bytes / max(total_bytes, 1), amounts)

        yield advance


def download(listing: Listing, paths: Sequence[str]) -> None:
    """Puts these files into the commit's snapshot, if the disk has room for all of them."""
    if not (paths := [path for path in paths if not (listing.snapshot / path).is_file()]):
        return
    # As with the hub's own downloads, only HF_HUB_DISABLE_PROGRESS_BARS hides the progress.
    reporter = Reporter(enabled=not client().utils.are_progress_bars_disabled())
    folder, needed = repository_folder(listing.repository), missing_bytes(listing, paths)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"the download from {listing.repository} needs {format_size(needed)}, and "
                f"{cache_root()} has {format_size(free)} free; {_ELSEWHERE}"
            )
        with _progress(reporter, f"Downloading {listing.repository}", needed) as advance:
            for path in paths:
                with _locked(listing, path, reporter):
                    if (listing.snapshot / path).is_file():  # the lock's last holder fetched it
                        continue
                    if not _blob(listing, path).is_file():
                        _fetch_blob(listing, path, advance)
                    _link(_blob(listing, path), listing.snapshot / path)
    except UnreachableError as error:
        raise InputError(f"{error}. The same command resumes the download") from None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = f"; {_ELSEWHERE}" if is_full else ""
        raise InputError(f"cannot download into {folder}: {error.strerror}{hint}") from error
