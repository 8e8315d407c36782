"""Builds chat messages from APIs that give a turn as several items."""

from pinfer_tune.model.chat.conversation import Json, tool_call


class Turns:
    def __init__(self) -> None:
        self.messages: list[Json] = []

    def _last(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]

    def add_text(self, role: str, text: str, field: str = "content") -> None:
        """Neighbours of one role are joined, since many templates want the roles to alternate."""
        message = self._last("system" if role == "developer" else role)
        if text:
            message[field] = f"{message[field]}\n\n{text}" if message.get(field) else text

    def add_thinking(self, text: str) -> None:
        if text:
            self.add_text("assistant", text, "reasoning_content")

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._last("assistant").setdefault("tool_calls", [])
        calls.append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": call_id})
