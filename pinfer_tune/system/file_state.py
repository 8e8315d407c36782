"""Notices that a model's file has changed, without reading it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pinfer_tune.system.errors import ModelFileError


@dataclass(frozen=True)
class FileState:
    """What the file system says of a file. A write alters it before it alters any byte."""

    path: str
    size_bytes: int
    inode: int
    modified_ns: int
    changed_ns: int  # unlike the time above, no program can put this one back

    @classmethod
    def of(cls, path: str | Path) -> Self:
        try:
            now = Path(path).stat()
        except FileNotFoundError as error:
            raise ModelFileError(Path(path), "was removed while in use") from error
        except OSError as error:
            raise ModelFileError(Path(path), f"cannot be read ({error.strerror})") from error
        times = now.st_mtime_ns, now.st_ctime_ns
        return cls(os.fspath(path), now.st_size, now.st_ino, *times)

    def check(self) -> None:
        """A new mode or link counts as a change too, since a write could hide behind it."""
        if (now := FileState.of(self.path)) == self:
            return
        change = "was cut short" if now.size_bytes < self.size_bytes else "was changed"
        change = "was replaced" if now.inode != self.inode else change
        raise ModelFileError(Path(self.path), f"{change} while in use")
