"""The hub's client, and its failures in plain words. It is imported only to use the network."""

import logging
from typing import Any

from pinfer_tune.system.errors import InputError


class UnreachableError(InputError):
    """The hub gave no answer, so what is on this machine has to do."""


def client() -> Any:
    import huggingface_hub.constants
    import huggingface_hub.errors
    import huggingface_hub.hf_api
    import huggingface_hub.utils  # it sets its own level of logging, so ours comes after it

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would log every retry
    return huggingface_hub


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def cause_of(error: BaseException) -> str:
    """The client's own messages hold signed links, so only the innermost cause is told."""
    if status := status_of(error):
        return f"HTTP {status}"
    if error.__cause__:
        return cause_of(error.__cause__)
    text = str(getattr(error, "strerror", None) or error).partition("\n")[0]
    if "Bearer" in text:  # the HTTP library quotes a header that it cannot send
        return "the token has a character that cannot be sent"
    return text or type(error).__name__


def refusal(error: Exception, repository: str, revision: str | None) -> InputError:
    """For any failure of a request about this repository."""
    errors, status = client().errors, status_of(error)
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{repository} is gated; accept its terms on Hugging Face, then run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repository} has no branch, tag or commit {revision or 'main'!r}")
    if isinstance(error, errors.RepositoryNotFoundError):
        return InputError(
            f"Hugging Face has no repository {repository}; check the name, or if it is private, "
            "run `hf auth login`"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UnreachableError(f"{repository} cannot be fetched, since HF_HUB_OFFLINE is set")
    if status and status < 500 and status not in (408, 429):
        hint = "; check the token with `hf auth whoami`" if status in (401, 403) else ""
        return InputError(f"Hugging Face refused a request for {repository} (HTTP {status}){hint}")
    return UnreachableError(
        f"Hugging Face did not supply {repository} ({cause_of(error)}); check the connection"
    )
