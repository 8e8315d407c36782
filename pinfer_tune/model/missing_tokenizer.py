"""The error for a model whose shapes are known, but which has no tokenizer."""

from pinfer_tune.model.checkpoint import Description
from pinfer_tune.system.errors import InputError


class MissingTokenizerError(InputError):
    """Such a model cannot run, but a dry run can still plan it from `description`."""

    def __init__(self, message: str, description: Description) -> None:
        super().__init__(message, description)
        self.message, self.description = message, description

    def __str__(self) -> str:
        return self.message
