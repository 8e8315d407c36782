"""Notices that a model's file has changed, without reading it."""

import os
from dataclasses import dataclass, replace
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
    attributes: tuple[int, ...]  # its links, mode and owners

    @classmethod
    def of(cls, path: str | Path) -> Self:
        try:
            now = Path(path).stat()
        except FileNotFoundError as error:
            raise ModelFileError(Path(path), "was removed while in use") from error
        except OSError as error:
            raise ModelFileError(Path(path), f"cannot be read ({error.strerror})") from error
        attributes = now.st_nlink, now.st_mode, now.st_uid, now.st_gid
        times = now.st_mtime_ns, now.st_ctime_ns
        return cls(os.fspath(path), now.st_size, now.st_ino, *times, attributes)

    def checked(self) -> "FileState":
        """The present state, if the content is still the same."""
        if (now := FileState.of(self.path)) == self:
            return now
        only_attributes = replace(now, changed_ns=self.changed_ns, attributes=self.attributes)
        if only_attributes == self and now.attributes != self.attributes:
            return now
        change = "was cut short" if now.size_bytes < self.size_bytes else "was changed"
        change = "was replaced" if now.inode != self.inode else change
        raise ModelFileError(Path(self.path), f"{change} while in use")
