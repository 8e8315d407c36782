"""The user's own files, which a store reads in place. They are only ever opened for reading."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from pinfer_tune.store.direct import DirectReader
from pinfer_tune.system.errors import ModelFileError
from pinfer_tune.system.file_state import FileState


class ModelFile(DirectReader):
    def __init__(self, state: FileState) -> None:
        self._state = state
        state.check()
        super().__init__(Path(state.path))
        self.check()

    def check(self) -> None:
        """Raises unless all that was read until now is what the store describes."""
        self._state.check()

    def failure(self, error_number: int) -> ModelFileError:
        return failure_of([self], error_number)


def failure_of(files: Sequence[ModelFile], error_number: int) -> ModelFileError:
    """For a read of one of these files that failed."""
    try:
        for file in files:
            file.check()
    except ModelFileError as change:
        return change
    fault = f"cannot be read ({os.strerror(error_number)})"
    if error_number == errno.EDOM:
        fault = "holds weights that are NaN or infinite"
    fault = fault if len(files) == 1 else f"or another of its parts {fault}"
    return ModelFileError(files[0].path, fault, "check the disk, or get the file again")
