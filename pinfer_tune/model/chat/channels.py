"""gpt-oss's format, in which one answer is several messages, each on a channel such as `final`."""

from pinfer_tune.model.chat.conversation import Message

CHANNEL, AFTER_CHANNEL = "<|channel|>", "<|message|>"
# If these were hidden, the messages of one answer would run together.
BETWEEN_MESSAGES = ("<|end|>", "<|start|>", "<|constrain|>")

_FINAL = f"{CHANNEL}final{AFTER_CHANNEL}"


def as_the_template_takes_it(message: Message, template: str) -> Message:
    """Of an answer that is sent back, such a template wants only the text of the final channel."""
    content = message.get("content", "")
    has_channels = content.startswith(CHANNEL) or _FINAL in content
    if message["role"] != "assistant" or _FINAL not in template or not has_channels:
        return message
    return {**message, "content": content.partition(_FINAL)[2]}
