"""Keeps the user's --text out of what is said about a failed run.

A program may repeat its prompt in any form, even as token ids. So where the text is the user's own,
a fault that is stored quotes nothing, and the quote goes to the terminal alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfer_tune.deploy.texts import Texts, builtin_texts
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.passwords import masked_output
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.watching import QuotingError

_FRAGMENT_CHARS = 16  # less would also hide the common phrases of a message


class PrivateText:
    def __init__(self, texts: Texts, reporter: Reporter) -> None:
        is_own = texts != builtin_texts()
        self._texts = [texts.calibration, texts.evaluation] if is_own else []
        self._reporter, self._shown = reporter, set[str]()

    def masked(self, error: Exception) -> str:
        return masked_output(str(error), self._texts, _FRAGMENT_CHARS)

    def stored(self, error: Exception) -> str:
        """What a study or a report may say of the error."""
        message = self.masked(error)
        if not (self._texts and isinstance(error, QuotingError)):
            return message
        if error.summary not in self._shown:
            self._shown.add(error.summary)
            self._reporter.note(f"A run went wrong: {message}")
        return f"{error.summary}; its output is not kept, since it may repeat your --text"

    @contextmanager
    def kept_out_of_faults(self) -> Iterator[None]:
        try:
            yield
        except (RunError, InputError) as error:
            if (message := self.stored(error)) == str(error):
                raise
            kind = RunError if isinstance(error, QuotingError) else type(error)
            raise kind(message) from None
