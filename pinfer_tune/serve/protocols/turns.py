"""Builds chat messages from APIs that give a turn as several items."""

from pinfer_tune.model.chat.conversation import Json, tool_call

_TEXTS = ("content", "reasoning_content")


class Turns:
    def __init__(self) -> None:
        self._messages: list[Json] = []  # whose texts are still lists of pieces

    @property
    def messages(self) -> list[Json]:
        return [
            message | {key: "\n\n".join(message[key]) for key in _TEXTS if key in message}
            for message in self._messages
        ]

    def _last(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]

    def add_text(self, role: str, text: str, field: str = "content") -> None:
        """Neighbours of one role are joined, since many templates want the roles to alternate."""
        message = self._last("system" if role == "developer" else role)
        if text:
            message.setdefault(field, []).append(text)

    def add_thinking(self, text: str) -> None:
        if text:
            self.add_text("assistant", text, "reasoning_content")

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._last("assistant").setdefault("tool_calls", [])
        calls.append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: str, text: str) -> None:
        self._messages.append({"role": "tool", "content": [text], "tool_call_id": call_id})
