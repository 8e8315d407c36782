"""Keeps an export from replacing a file that no export of the same model wrote.

An export's folder holds only what its runtime takes, so the digests are kept in the user's cache.
"""

import hashlib
import os
from collections.abc import Generator, Iterable
from pathlib import Path

from pinfer_tune.results.written import sha256_of
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import recall, remember


class ExportedFiles:
    def __init__(self, folder: Path, exporter: str, model: str) -> None:
        self.folder, self._exporter, self._model = folder, exporter, model
        self._digests: dict[str, str] = {}  # of the new contents, by file name

    def _key(self, name: str, digest: str) -> tuple[str, ...]:
        return "exported", self._exporter, self._model, name, digest

    def _refusal(self, name: str) -> InputError:
        return InputError(
            f"{self.folder / name} was edited, or is not known as an export of {self._model}; "
            "move it away, or give another --out"
        )

    def _is_replaceable(self, name: str) -> bool:
        if not os.path.lexists(path := self.folder / name):
            return True
        digest = sha256_of(path)
        if digest is None:
            raise self._refusal(name)
        return digest == self._digests.get(name) or recall(self._key(name, digest)) is not None

    def check_replaceable(self, name: str) -> None:
        if not self._is_replaceable(name):
            raise self._refusal(name)

    def _same_as_file(self, name: str, pieces: Iterable[bytes]) -> Generator[bytes, None, None]:
        with (self.folder / name).open("rb") as file:
            for piece in pieces:
                if file.read(len(piece)) != piece:
                    raise self._refusal(name)
                yield piece
            if file.read(1):
                raise self._refusal(name)

    def checked(self, name: str, pieces: Iterable[bytes]) -> Generator[bytes, None, None]:
        """Passes a file's new content on. An unknown file may get only the content that it has."""
        digest = hashlib.sha256()
        for piece in pieces if self._is_replaceable(name) else self._same_as_file(name, pieces):
            digest.update(piece)
            yield piece
        self._digests[name] = digest.hexdigest()

    def record(self) -> None:
        """Just before the new files take their places. One may have come in the way meanwhile."""
        for name, digest in self._digests.items():
            self.check_replaceable(name)
            remember(self._key(name, digest), "")
