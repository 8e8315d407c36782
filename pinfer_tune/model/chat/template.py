"""A model's chat template, which turns a conversation into the text of a prompt."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pinfer_tune.model.chat.conversation import Conversation
from pinfer_tune.model.chat.meter import LimitError, MemoryLimitError
from pinfer_tune.model.chat.sandbox import Sandbox
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.prompts import LEAST_MEMORY_BYTES, NoRoomError, PromptLimits, check_text
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.native import lib
from pinfer_tune.system.units import KIB

_MAX_BYTES_PER_POSITION = 4 * KIB  # of the context, however much the budget leaves
_MAX_CAUSE_LENGTH = 500  # a template chooses the message of its own error


@contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        kind = NoRoomError if isinstance(error, MemoryLimitError) else InputError
        raise kind(f"the model's chat template {error}") from None
    except Exception as error:  # a template can raise anything
        cause = str(error)[:_MAX_CAUSE_LENGTH]
        raise InputError(f"the model's chat template failed: {cause}") from None


class ChatTemplate:
    def __init__(self, config: TextConfig, memory_bytes: int) -> None:
        """Compiles the template, in at most `memory_bytes`."""
        self._sandbox, self._special_tokens = Sandbox(), config.special_tokens
        self._takes_later: bool | None = None
        try:
            with _template_errors():
                self._compiled = self._sandbox.compile_within(
                    config.chat_template or "", memory_bytes
                )
        finally:
            lib.pt_os_trim()

    def takes_later_system_messages(self, limits: PromptLimits) -> bool:
        """Many templates refuse one that is not the first message, or silently leave it out."""
        if self._takes_later is None:
            roles = ("system", "user", "assistant", "system", "user")
            turns = [{"role": role, "content": f"Turn {i}."} for i, role in enumerate(roles)]
            self._takes_later = False
            with suppress(InputError):
                text = self.render(Conversation(turns), limits)
                self._takes_later = all(turn["content"] in text for turn in turns)
        return self._takes_later

    def render(self, conversation: Conversation, limits: PromptLimits) -> str:
        """The conversation, up to where the model's next turn begins."""
        variables = {
            "documents": None,
            **conversation.variables,
            **self._special_tokens,
            "messages": conversation.messages,
            "add_generation_prompt": True,
            "tools": conversation.tools or None,
        }
        enough = LEAST_MEMORY_BYTES + _MAX_BYTES_PER_POSITION * limits.context
        with _template_errors():
            text = self._sandbox.render_within(
                self._compiled, variables, min(limits.memory_bytes, enough)
            )
        check_text(text)
        return text
